// A model as a check needs it: the graph before canonicalisation, with every tensor that it names.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ir/model.hpp"

namespace isobit::check {

class Model {
 public:
  static Model from_file(const std::filesystem::path& path);
  static Model from_bytes(std::string_view bytes);

  /// The variant that a run on these inputs takes.
  [[nodiscard]] Model for_inputs(const std::map<std::string, Tensor>& inputs) const;

  [[nodiscard]] const ir::Graph& graph() const { return model_.graph; }
  /// The model's own outputs are the first of the graph's.
  [[nodiscard]] std::span<const ir::Port> own_outputs() const {
    return std::span(model_.graph.outputs).first(model_.own_outputs);
  }
  /// Every named tensor, each after those that it depends on.
  [[nodiscard]] const std::vector<ir::Port>& tensors() const { return tensors_; }
  /// The node that writes a tensor. Equal tensors are one in the graph, so this may not be the origin there.
  [[nodiscard]] ir::Origin producer(const ir::Port& tensor) const;
  /// If an integer input is used as an index, such as a token's id, the size of the smallest axis that it indexes.
  [[nodiscard]] std::optional<std::int64_t> index_limit(const ir::Port& input) const;

 private:
  Model(ir::Model model, std::string_view bytes);
  void order_tensors();

  ir::Model model_;
  std::vector<ir::Port> tensors_;
  std::map<std::string, ir::Origin> producers_;
  /// By tensor, in the order of the nodes.
  std::map<std::string, std::size_t> places_;
};

}  // namespace isobit::check
