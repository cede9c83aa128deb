// Reads an ONNX model into a graph of primitives. docs/operators.md says what it accepts.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::onnx {

struct ReadOptions {
  /// Where the model's external data lies. Empty: none is allowed.
  std::filesystem::path folder{};
  /// More tensors of the main graph to return, by name.
  std::vector<std::string> outputs{};
  /// Return every tensor that a node of the main graph produces.
  bool all_outputs = false;
  /// Names or operator types of nodes that the precision setting leaves in float32. Each must match a node.
  std::vector<std::string> keep_fp32{};
};

struct Model {
  /// Its outputs are the model's own, then the extra ones. An input that has an initializer is a constant.
  ir::Graph graph;
  std::size_t own_outputs = 0;
  /// What the user should know, though it is no error.
  std::vector<std::string> notes{};
};

/// The result does not refer to `bytes`. Throws Error on a model that is damaged or out of scope, whatever its bytes.
Model read(std::string_view bytes, const ReadOptions& options);

}  // namespace isobit::onnx
