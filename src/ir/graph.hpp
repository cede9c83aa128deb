// The intermediate representation: a list of primitives, each of which defines one tensor.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/expr.hpp"
#include "base/hash.hpp"
#include "base/tensor.hpp"
#include "ir/function.hpp"
#include "ir/op.hpp"

namespace isobit::ir {

/// A node, and the tensor that it defines.
using Id = std::int32_t;

constexpr std::size_t kHighestRank = 16;

struct Graph;
struct PluginCall;

struct Node {
  Op op = Op::input;
  DType dtype = DType::f32;
  Shape shape{};
  std::vector<Id> inputs{};
  Fn fn = Fn::cast;
  OpAttributes attributes{};
  /// The attributes that may depend on sizes.
  std::vector<Expr> exprs{};
  Tensor data{};
  Hash data_hash{};
  std::vector<std::shared_ptr<const Graph>> bodies{};
  std::shared_ptr<const PluginCall> plugin{};
  /// The model's node that this one comes from, as a position in Graph::origins, or -1. It changes no result.
  int origin = -1;
  /// The precision setting leaves this node in float32.
  bool keep_fp32 = false;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] bool is(Fn function) const { return op == Op::map && fn == function; }
  /// The attributes, whose type traits_of(op) gives.
  template <class Type>
  [[nodiscard]] const Type& as() const {
    return std::get<Type>(attributes);
  }
  template <class Type>
  [[nodiscard]] Type& as() {
    return std::get<Type>(attributes);
  }
};

struct Port {
  std::string name;
  Id id;
};

struct Origin {
  std::string name, type;
};

/// A condition on sizes that could not be proved while building. A run checks it once its symbols are known.
struct Requirement {
  Expr nonnegative;
  std::string message;
};

struct Graph {
  /// Every node comes after its inputs, and after the nodes that define the symbols in its shape and attributes.
  std::vector<Node> nodes{};
  /// An input's dimension is a constant or a plain symbol, which the input then defines.
  std::vector<Port> inputs{};
  std::vector<Port> outputs{};
  /// Names by symbol id, for messages.
  std::vector<std::string> symbols{};
  std::vector<Requirement> requirements{};
  std::vector<Origin> origins{};

  const Node& operator[](Id id) const { return nodes[id]; }
  [[nodiscard]] Id size() const { return static_cast<Id>(nodes.size()); }
};

/// The symbols whose values a node finds while the graph runs.
Ints symbols_defined_by(const Node& node);

/// Drops the nodes on which neither an output nor a requirement depends. Inputs stay.
Graph without_dead_nodes(Graph graph);

/// One line per node.
std::string to_string(const Graph& graph);

/// Of a node that has results.
Shape result_shape(const Node& node, std::int64_t position);

inline bool is_counted_loop(const Node& node) { return node.op == Op::control && node.as<attr::Control>().is_counted; }

/// Whether attention takes heads of this size.
bool fits_attention(const Expr& head_size);

/// A convolution's attributes, each with one entry per spatial axis.
struct ConvGeometry {
  Ints strides, dilations;
  Shape padding;  // before; what comes after follows from the size of the output
  std::int64_t groups = 1;
};
ConvGeometry geometry_of(const Node& conv);

/// Of a matmul or a convolution.
const SumOrder& sum_order_of(const Node& product);
SumOrder& sum_order_of(Node& product);

}  // namespace isobit::ir
