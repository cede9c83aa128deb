// The parts of onnx.proto that matter here. Every string_view points into the model's bytes.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/tensor.hpp"

namespace isobit::onnx::proto {

using Names = std::vector<std::string_view>;
/// Versions by domain. The default domain is "".
using Opsets = std::map<std::string_view, std::int64_t>;

/// A tensor whose elements are still encoded. A sparse one has `indices`, and `values` in place of its own data.
struct Tensor {
  std::string_view name;
  std::int64_t type = 0;
  Ints shape;
  std::optional<std::string_view> raw;
  std::vector<double> reals;
  Ints integers;
  bool is_external = false;
  std::map<std::string_view, std::string_view> external;
  std::shared_ptr<const Tensor> values, indices;
};

struct Graph;

/// A single number or string is a list of one.
struct Attribute {
  std::string_view name;
  /// Inside a function: the caller's attribute that this one stands for.
  std::string_view reference;
  bool is_list = false;
  Ints integers;
  std::vector<double> reals;
  Names strings;
  std::shared_ptr<const Tensor> tensor;
  std::shared_ptr<const Graph> graph;
};

struct Node {
  std::string_view name, type, domain, overload;
  Names inputs, outputs;  // an empty name leaves one out
  std::vector<Attribute> attributes;
};

struct Dimension {
  std::int64_t size = -1;
  std::string_view name;
};

struct ValueInfo {
  std::string_view name;
  bool is_tensor = true;
  std::int64_t type = 0;
  std::optional<std::vector<Dimension>> shape;
};

struct Graph {
  std::vector<Node> nodes;
  std::vector<Tensor> initializers;
  std::vector<ValueInfo> inputs, outputs;
};

struct Function {
  std::string_view name, domain, overload;
  Names inputs, outputs;
  std::vector<Attribute> defaults;
  std::vector<Node> nodes;
  Opsets opsets;
};

struct Model {
  Graph graph;
  Opsets opsets;
  std::vector<Function> functions;
};

/// Throws Error unless the bytes are a ModelProto with a graph.
Model parse(std::string_view bytes);

}  // namespace isobit::onnx::proto
