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

namespace isobit::ir {

/// A node, and the tensor that it defines.
using Id = std::int32_t;

constexpr std::size_t kHighestRank = 16;

/// Each comment lists the inputs and the attributes; ir/builder.hpp says what they mean.
enum class Op : std::uint8_t {
  input,      // ints: position among the graph's inputs
  constant,   // data
  sizes,      // exprs: the elements
  iota,       //
  map,        // operands; fn
  reshape,    // x
  permute,    // x; ints: the axis of x that each axis comes from
  broadcast,  // x
  slice,      // x; exprs: starts; ints: steps
  window,     // x; ints: axis, stride, dilation
  pad,        // x, fill; exprs: the padding before each axis
  concat,     // parts; ints: axis
  gather,     // data, indices
  copy,       // x; ints: the multiple of elements at which each row starts
  scatter,    // data, updates, indices; fn
  reduce,     // x; fn; ints: axes
  scan,       // x; fn
  sort,       // x; ints: descending
  matmul,     // a, b; ints: Summation
  conv,       // x, filter; ints: Summation, groups, strides, dilations; exprs: the padding before each axis
  attention,  // q, k, v, up to two biases; reals: scale; ints: NaN guard
  measure,    // x; ints: symbol; exprs: its least and greatest value
  control,    // arguments; bodies; ints: Control, then the symbols that it defines; exprs: its results' sizes
  plugin,     // arguments; plugin; exprs: its results' sizes
  result,     // control or plugin; ints: position
  // Canonicalisation replaces the rest by primitives.
  softmax,     // x
  layer_norm,  // x, optionally scale, optionally shift; ints: axes; reals: epsilon
  batch_norm,  // x, scale, shift, mean, variance; reals: epsilon
};

constexpr int kOpCount = static_cast<int>(Op::batch_norm) + 1;

std::string_view name_of(Op op);

/// A view computes nothing: each of its elements is one element of its input.
constexpr bool is_view(Op op) { return op >= Op::reshape && op <= Op::window; }

/// Such a node defines no tensor itself: its `result` nodes do.
constexpr bool has_results(Op op) { return op == Op::control || op == Op::plugin; }

/// How a matmul or a convolution adds its products. docs/numerics.md defines both.
enum class Summation : std::uint8_t { fma, tensor_core };

enum class Control : std::uint8_t { branch, loop };

struct Graph;
struct PluginCall;

struct Node {
  Op op = Op::input;
  DType dtype = DType::f32;
  Shape shape{};
  std::vector<Id> inputs{};
  Fn fn = Fn::cast;
  Ints ints{};
  std::vector<Expr> exprs{};
  std::vector<double> reals{};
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

/// Whether attention takes heads of this size.
bool fits_attention(const Expr& head_size);

/// A convolution's attributes, each with one entry per spatial axis.
struct ConvGeometry {
  Ints strides, dilations;
  Shape padding;  // before; what comes after follows from the size of the output
  std::int64_t groups = 1;
};
ConvGeometry geometry_of(const Node& conv);
inline Summation summation_of(const Node& node) { return static_cast<Summation>(node.ints[0]); }

}  // namespace isobit::ir
