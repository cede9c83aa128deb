// Builds graphs, and defines what each primitive computes.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::ir {

struct TensorType;

/// Appends nodes to a graph. It infers shapes, throws on operands that do not fit, gives equal nodes one id, and
/// drops views that change nothing. None of this changes a value. References to nodes stay valid while it lives.
///
/// The 16-bit floats and the quantised types are storage types. A map, reduction or scan over them works in float32 and
/// rounds its result once, and its operands may mix them with float32.
class Builder {
 public:
  Builder() = default;
  /// Starts with the symbols and origins of `source`, but with none of its nodes or requirements.
  explicit Builder(const Graph& source);

  const Node& operator[](Id id) const { return nodes_[id]; }
  [[nodiscard]] Id size() const { return static_cast<Id>(nodes_.size()); }
  [[nodiscard]] const Shape& shape(Id id) const { return nodes_[id].shape; }
  [[nodiscard]] DType dtype(Id id) const { return nodes_[id].dtype; }
  [[nodiscard]] int rank(Id id) const { return nodes_[id].rank(); }
  [[nodiscard]] const std::vector<std::string>& symbols() const { return graph_.symbols; }
  [[nodiscard]] const std::vector<Requirement>& requirements() const { return graph_.requirements; }

  /// Later nodes and requirements come from this node of the model.
  void begin_origin(Origin origin, bool keep_fp32 = false);
  void continue_origin(const Node& node);
  /// Whether the precision setting leaves later nodes in float32.
  [[nodiscard]] bool keeps_fp32() const { return keep_fp32_; }
  void keep_fp32(bool keep) { keep_fp32_ = keep; }
  /// Whether ops::check_indices makes an index that is out of range an error.
  [[nodiscard]] bool checks_indices() const { return checks_indices_; }
  void check_indices(bool check) { checks_indices_ = check; }

  Expr new_symbol(std::string name, Bounds bounds = {0, kLargestSize});
  /// Throws now if the condition cannot hold, and otherwise has runs check it unless it always holds.
  void require_nonnegative(const Expr& value, const std::string& message);
  void require_equal(const Expr& a, const Expr& b, const std::string& message);

  Id input(std::string name, DType dtype, Shape shape);
  void output(std::string name, Id id);
  /// The graph, without dead nodes.
  [[nodiscard]] Graph finish() &&;
  /// A graph of just what `ids` depend on, with them as its outputs. It keeps only the inputs that they need.
  [[nodiscard]] Graph extract(const std::vector<Id>& ids) const;

  Id constant(Tensor tensor);
  Id scalar(DType dtype, double value);
  Id integer(DType dtype, std::int64_t value);
  /// An int64 tensor of a static shape with these elements. It is a constant if they all are.
  Id sizes(std::vector<Expr> elements, const Ints& shape);
  /// The int64 vector 0, 1, …, count - 1.
  Id iota(const Expr& count);

  /// Applies `fn` to each element. The operands broadcast as in NumPy, and have one compute type (select's condition
  /// is bool). The result is rounded or wrapped to `dtype`: by default bool for a comparison, else the operands' type.
  /// A cast to an integer truncates and saturates a float (NaN gives 0) and wraps an integer; to bool it is x != 0.
  Id map(Fn fn, std::vector<Id> operands, std::optional<DType> dtype = std::nullopt);
  Id cast(Id x, DType dtype) { return map(Fn::cast, {x}, dtype); }

  Id reshape(Id x, Shape shape);
  /// Axis i of the result is axis order[i] of x.
  Id permute(Id x, Ints order);
  /// Repeats axes of size 1, and adds leading axes, to reach `shape`.
  Id broadcast(Id x, Shape shape);
  /// The shape to which two shapes broadcast.
  static Shape common_shape(const Shape& a, const Shape& b);
  /// result[i] = x[start + step * i] on each axis. Steps may be negative. Every position must lie inside x.
  Id slice(Id x, Shape starts, Shape sizes, Ints steps);
  Id slice_axis(Id x, int axis, const Expr& start, const Expr& size, std::int64_t step = 1);
  /// Replaces `axis` by two of sizes `count` and `size`: result[i, j] = x[i * stride + j * dilation].
  Id window(Id x, int axis, const Expr& count, const Expr& size, std::int64_t stride, std::int64_t dilation);
  /// Surrounds x with the scalar `fill`. A negative amount crops.
  Id pad(Id x, Shape before, const Shape& after, Id fill);
  Id concat(std::vector<Id> parts, int axis);
  /// x, stored in row-major order with each row starting at a multiple of `row_alignment` elements.
  Id copy(Id x, std::int64_t row_alignment = 1);

  /// k int64 index tensors, which broadcast to a shape S, select along the first k axes of data:
  /// result[s, rest] = data[indices[0][s], …, indices[k-1][s], rest]. A negative index counts from the end, and one
  /// that is still out of range is clamped.
  Id gather(Id data, std::vector<Id> indices);
  /// The inverse of gather: a copy of data in which, for each s in row-major order, the selected elements become
  /// fn(old, updates[s, rest]). `fn` is add, mul, min or max, or cast to overwrite. A negative index counts from the
  /// end; an update whose index is still out of range is dropped.
  Id scatter(Id data, std::vector<Id> indices, Id updates, Fn fn = Fn::cast);
  /// A scatter that overwrites rows of data[rows, length] where they lie, so nothing else may read `data`. No index is
  /// negative. `output` is the port whose state this completes, or -1. Only scheduling makes this node.
  Id update(Id data, Id rows, Id updates, std::int64_t output);

  /// Combines along `axes`, which keep a size of 1. `fn` is add, mul, min or max; nothing gives its identity.
  Id reduce(Fn fn, Id x, Ints axes, std::optional<DType> dtype = std::nullopt);
  /// The inclusive running add, mul, min or max along the last axis. For `from_end`, see ScanOrder.
  Id scan(Fn fn, Id x, bool from_end = false);
  /// The int64 positions that sort the last axis. Ties keep their order, -0 equals +0, and NaN is the largest.
  /// With `count`, only that many of the first.
  Id sort(Id x, bool descending, const std::optional<Expr>& count = std::nullopt);

  /// Greedy suppression of boxes[batch, n, 4], each a low and a high corner, for each row of scores[batch, rows, n].
  /// The boxes whose score is neither NaN nor at most `score_threshold` are taken best first, ties in their order.
  /// One is kept unless its intersection over union with one that was kept exceeds `overlap_threshold`. The result
  /// [batch, rows, width] has the int64 positions of the first `most` that are kept, and then -1. The floats are
  /// worked in float32, and the last three operands are scalars.
  Id suppress(Id boxes, Id scores, Id most, Id overlap_threshold, Id score_threshold, const Expr& width);
  /// Divides regions of x[batch, rows, columns, channels] into height × width bins, and samples each bin evenly by
  /// linear interpolation. images[regions] indexes the batch, as in gather. bins[regions, 2, 3] has, for the rows and
  /// the columns, the region's start, a bin's size and its number of samples, of which at most 65,536 are taken.
  /// A sample more than one element outside x is 0. The result [regions, height, width, channels] has the samples'
  /// mean if `fn` is add, and their largest weighted neighbour if it is max; 0 without samples. For float32 and
  /// float64.
  Id pool_bins(Fn fn, Id x, Id images, Id bins, std::int64_t height, std::int64_t width);
  /// The unscaled Fourier transform [batch…, 2, n] of float64 x[batch…, 1 or 2, n]: real parts, then imaginary ones.
  Id fft(Id x, bool inverse);

  /// a[batch…, m, k] times b[batch…, k, n], both of rank 2 or more; the batch axes broadcast. For float32 and the
  /// 16-bit floats. The sum is a float32 value, rounded to the operands' type. With float8 operands it stays float32.
  /// Quantised integers, of which b is signed, give their exact int32 sum; a pass may ask for that in float32.
  Id matmul(Id a, Id b);
  /// Channels last: x[n, space…, c] and filter[out, taps…, c / groups] give [n, out_space…, out]. Positions outside
  /// x count as zeros. Types as for matmul.
  Id conv(Id x, Id filter, const ConvGeometry& geometry, const Shape& out_space);
  /// softmax(scale * q kᵀ + biases) v, for q[batch…, m, d], k[batch…, n, d] and v[batch…, n, e]. `more` is as in
  /// AttentionInputs. Only canonicalisation makes this node.
  Id attention(Id q, Id k, Id v, const std::vector<Id>& more, const attr::Attention& attributes);
  /// Causal attention of q[tokens, heads, d] over keys and values [pages, page size, shared heads, d]. Neighbouring
  /// heads share one. The other operands are int32. Sequence s has the tokens from starts[s], which ascend from 0, up
  /// to the next start, and they have the positions from pasts[s] on. Its keys lie in the pages table[s, :], in order.
  /// A token sees the `window` keys that end at its position, or with 0 all up to there. Pages and positions are
  /// clamped. The bits are those of attention() with that mask.
  Id paged_attention(Id q, Id keys, Id values, Id table, Id starts, Id pasts, std::int64_t window,
                     const attr::Attention& attributes);

  /// A new symbol that takes the value of an int64 scalar. A run fails if the value is outside `bounds`.
  /// Measuring a scalar again, with the same bounds, gives the same symbol.
  Expr measure(Id x, std::string name, Bounds bounds = {0, kLargestSize});
  /// Runs one of two graphs, by the bool scalar `condition`, on `arguments`. Bodies are closed graphs with symbols of
  /// their own, which their inputs define. Results of the two agree in type and rank. A dimension of a result is a
  /// constant where the bodies agree on one, and otherwise a new symbol.
  std::vector<Id> branch(Id condition, std::vector<Id> arguments, Graph if_true, Graph if_false);
  /// Runs `body` while its first argument, a bool scalar, is true. The body's first `stacked` outputs are slices, which
  /// a run requires to keep their shape. The others are carried: they replace the first arguments, and may change their
  /// sizes. Returns each slice of all turns along a new first axis, and then the last carried values. Without a turn,
  /// the open sizes of a slice are 0.
  std::vector<Id> loop(std::vector<Id> arguments, Graph body, std::int64_t stacked = 0);
  /// Runs `body` `count` times, with the number of the turn as one more input, an int64 scalar. Outputs and results are
  /// as for loop(), but no size changes, and `slices` gives the shape of each slice in this graph's sizes.
  std::vector<Id> repeat(const Expr& count, std::vector<Id> arguments, Graph body, const std::vector<Shape>& slices);
  /// Runs foreign code on `arguments`, which keep their types under every precision setting. It must be a function of
  /// them and of its attributes alone: equal calls are merged, and one whose results are not used is dropped.
  std::vector<Id> plugin(PluginCall call, std::vector<Id> arguments, const std::vector<TensorType>& results);

  /// Along the last axis.
  Id softmax(Id x);
  /// (x - mean) / sqrt(variance + epsilon) over `axes`, times scale, plus shift. These two broadcast to x's shape,
  /// and a shift needs a scale.
  Id layer_norm(Id x, Ints axes, double epsilon, std::optional<Id> scale = {}, std::optional<Id> shift = {});
  /// The four vectors apply along axis 1.
  Id batch_norm(Id x, Id scale, Id shift, Id mean, Id variance, double epsilon);

  /// Appends a complete node after checking it, or finds its equal. This is how passes copy and alter nodes.
  Id add(Node node);

 private:
  std::optional<Id> simplified_view(const Node& node);
  void add_result_sizes(Node& node, const std::vector<const Node*>& candidates);
  std::vector<Id> add_control(Node node);
  std::vector<Id> broadcast_together(std::vector<Id> operands);
  void require(Requirement requirement);
  Id find_or_append(Node node);

  Graph graph_;  // all but the nodes
  std::deque<Node> nodes_;
  /// An open-addressed table of the nodes, at most half full. A node-based map would scatter a large graph's heap.
  std::vector<std::pair<std::uint64_t, Id>> by_hash_;
  std::set<std::string> required_;
  std::map<std::tuple<Id, std::int64_t, std::int64_t>, Expr> measured_;
  int origin_ = -1;
  bool keep_fp32_ = false;
  bool checks_indices_ = false;

  friend Graph rewrite(Graph, const std::function<Id(Builder&, Node, Id)>&, const std::function<Expr(const Expr&)>&);
};

/// Rebuilds a graph node by node. `rule` gets each node, with its inputs already in the new graph, and its old id.
/// It returns the node's replacement, and so sees only what is upstream. `resize`, if given, first maps every size.
/// A graph that is moved in gives its nodes' memory to the new one, which keeps a large graph's heap in order.
Graph rewrite(Graph graph, const std::function<Id(Builder&, Node, Id)>& rule,
              const std::function<Expr(const Expr&)>& resize = {});

/// The value of a tensor that is one constant number, seen through any views of it.
std::optional<double> uniform_value(const Builder& builder, Id id);

/// The tensor that `id` is, or is a view of.
template <class Nodes>
Id base_of(const Nodes& nodes, Id id) {
  while (is_view(nodes[id].op)) id = nodes[id].inputs[0];
  return id;
}

/// Applies to `replacement` the views that lead from `base` to `id`.
Id replay_views(Builder& builder, Id id, Id base, Id replacement);

/// 0, 1, …, rank - 1, with the axis `from` moved to the position `to`: an order for Builder::permute.
Ints moved_axis(int rank, int from, int to);
Ints inverse_order(const Ints& order);

}  // namespace isobit::ir
