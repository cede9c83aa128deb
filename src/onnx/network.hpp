// An ONNX model as TensorRT's scripts see it: a list of layers, between ports that they may change.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/model.hpp"
#include "isobit/isobit.hpp"

namespace isobit::onnx {

namespace proto {
struct Graph;
}  // namespace proto

/// A node of the main graph. `name` is what ReadOptions::keep_fp32 calls it, and an operand that is left out is "".
struct Layer {
  std::string name, type;
  std::vector<std::string> inputs, outputs;
};

/// What a model declares. Its weights are not read.
struct Outline {
  std::vector<std::string> inputs, outputs;
  std::vector<Layer> layers;
  std::vector<TensorInfo> weights;

  /// Whether the model brings its own scales.
  [[nodiscard]] bool is_quantised() const;
};

Outline read_outline(std::string_view bytes);

/// Every key is a tensor's name in the model.
struct PortEdits {
  /// -1 is an open size.
  std::map<std::string, Ints> input_shapes{};
  /// Unless it is empty, these tensors replace the model's outputs.
  std::vector<std::string> outputs{};
  /// The port takes this type, and a cast lies between it and the model.
  std::map<std::string, DType> types{};
  std::map<std::string, std::string> names{};

  [[nodiscard]] bool empty() const { return input_shapes.empty() && outputs.empty() && types.empty() && names.empty(); }

  /// Before reading: the shapes and the outputs. `graph` then refers to this object.
  void declare(proto::Graph& graph) const;
  /// A profile has the new names, and the reader needs the model's.
  void restore_names(ir::InputRanges& profile) const;
  /// After reading: the types and the names.
  void finish(ir::Graph& graph) const;
};

}  // namespace isobit::onnx
