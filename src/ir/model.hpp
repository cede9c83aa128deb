// What every front end takes and gives, and the options that all of them treat alike.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"
#include "ir/builder.hpp"

namespace isobit {
class Plugin;
}  // namespace isobit

namespace isobit::ir {

/// A shape profile: by input name, the range of each axis.
using InputRanges = std::map<std::string, std::vector<Bounds>>;

/// The name of a graph's last input, if that is the uint64 vector of a run's seeds. No model's input can have it, as it
/// is not UTF-8.
constexpr std::string_view kSeeds = "\xffseeds";

struct ReadOptions {
  /// Where the model's other files lie. Empty: none is allowed.
  std::filesystem::path folder{};
  /// More tensors of the main graph to return, by name.
  std::vector<std::string> outputs{};
  /// Return every tensor that a node of the main graph produces.
  bool all_outputs = false;
  /// Names or operator types of nodes that the precision setting leaves in float32. Each must match a node.
  std::vector<std::string> keep_fp32{};
  std::vector<std::shared_ptr<const Plugin>> plugins{};
  /// A reader uses them only for what it could not read otherwise.
  std::vector<InputRanges> profiles{};
  /// Told of the parts of the model's bytes whose weights have been copied. May be empty.
  CopiedBytes copied{};
  /// For Builder::check_indices.
  bool check_indices = false;
  /// Names of weights that become inputs. A reader ignores those that it does not have.
  std::vector<std::string> overridable{};
  /// Whether random operators read the input kSeeds. Otherwise their seed is 0.
  bool takes_seeds = false;
  /// Whether the precision setting will give float32 tensors 16 bits.
  bool narrows_floats = false;

  /// That which a profile gives an input.
  [[nodiscard]] std::optional<std::size_t> rank_of(const std::string& input) const;
};

struct Model {
  /// Its outputs are the model's own, then the extra ones.
  Graph graph;
  std::size_t own_outputs = 0;
  /// What the user should know, though it is no error.
  std::vector<std::string> notes{};
  /// It depends on no other file and on no profile, so that the cache can recognise it without reading it.
  bool self_contained = false;
  /// The other graphs, with the same ports, if ranks depend on sizes. See ir/variants.hpp.
  std::vector<Graph> variants{};
};

/// Decides ReadOptions::keep_fp32 for each node of a model.
class Fp32Choice {
 public:
  explicit Fp32Choice(const std::vector<std::string>& entries);

  /// Whether a node is to stay in float32: the second argument of Builder::begin_origin.
  bool keeps(const Origin& origin);
  /// After the last node. Throws if an entry matched none.
  void expect_all_matched() const;

 private:
  std::map<std::string, bool> matched_;
};

/// The tensors of a model's main graph.
struct TensorNames {
  /// The model's own outputs.
  std::vector<std::string_view> outputs;
  /// What its nodes produce, in their order.
  std::vector<std::string_view> produced;
  /// Nothing if the name is unknown, or stands for something other than a tensor.
  std::function<std::optional<Id>(std::string_view name)> find;
};

/// Adds what ReadOptions::outputs and all_outputs ask for. The model's own outputs must have been added.
void add_extra_outputs(Builder& builder, const TensorNames& names, const ReadOptions& options);

}  // namespace isobit::ir
