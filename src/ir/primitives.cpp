// The constructor of each primitive: it infers the result's type and shape, and leaves checking to Builder::add.
#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ir/broadcasting.hpp"
#include "ir/builder.hpp"
#include "ir/idle_views.hpp"

namespace isobit::ir {
namespace {

void check_axis(std::int64_t axis, int rank) {
  if (axis < 0 || axis >= rank) reject("axis {} is out of range for a tensor with {} axes", axis, rank);
}

void check_count(std::size_t count, std::size_t rank) {
  if (count != rank) reject("an attribute has {} entries for {} axes", count, rank);
}

Shape followed_by(Shape front, const Shape& back, std::size_t first) {
  front.insert(front.end(), back.begin() + static_cast<std::ptrdiff_t>(std::min(first, back.size())), back.end());
  return front;
}

}  // namespace

Id Builder::constant(Tensor tensor) {
  const Hash hash = hash_bytes(tensor.data, tensor.bytes());
  return add(
      {.op = Op::constant, .dtype = tensor.dtype, .shape = to_shape(tensor.shape), .data = tensor, .data_hash = hash});
}

Id Builder::scalar(DType dtype, double value) {
  const Tensor tensor = Tensor::allocate(dtype, {});
  set_real(tensor, 0, value);
  return constant(tensor);
}

Id Builder::integer(DType dtype, std::int64_t value) {
  const Tensor tensor = Tensor::allocate(dtype, {});
  set_integer(tensor, 0, value);
  return constant(tensor);
}

Id Builder::sizes(std::vector<Expr> elements, const Ints& shape) {
  const std::optional<Ints> values = static_sizes(elements);
  if (!values)
    return add({.op = Op::sizes, .dtype = DType::i64, .shape = to_shape(shape), .exprs = std::move(elements)});
  const Tensor tensor = Tensor::allocate(DType::i64, shape);
  invariant(tensor.elements() == std::ssize(*values), "sizes do not fill their shape");
  std::ranges::copy(*values, tensor.as<std::int64_t>());
  return constant(tensor);
}

Id Builder::iota(const Expr& count) { return add({.op = Op::iota, .dtype = DType::i64, .shape = {count}}); }

Shape Builder::common_shape(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape shape = a.size() < b.size() ? b : a;
  const std::size_t extra = shape.size() - shorter.size();
  for (std::size_t axis = 0; axis < shorter.size(); ++axis)
    shape[extra + axis] = broadcast_size(shape[extra + axis], shorter[axis]);
  return shape;
}

std::vector<Id> Builder::broadcast_together(std::vector<Id> operands) {
  Shape whole;
  for (const Id operand : operands) whole = common_shape(whole, shape(operand));
  for (Id& operand : operands) operand = broadcast(operand, whole);
  return operands;
}

Id Builder::map(Fn fn, std::vector<Id> operands, std::optional<DType> dtype) {
  invariant(std::ssize(operands) == arity(fn), "a function got the wrong number of operands");
  if (!dtype) {
    dtype = this->dtype(operands.back());
    for (std::size_t i = fn == Fn::select ? 1 : 0; i < operands.size(); ++i) {
      if (this->dtype(operands[i]) != dtype) dtype = compute_type(*dtype);
    }
    if (yields_bool(fn)) dtype = DType::boolean;
  }
  operands = broadcast_together(std::move(operands));
  return add({.op = Op::map, .dtype = *dtype, .shape = shape(operands[0]), .inputs = operands, .fn = fn});
}

Id Builder::reshape(Id x, Shape shape) {
  if (shape == this->shape(x)) return x;
  return add({.op = Op::reshape, .dtype = dtype(x), .shape = std::move(shape), .inputs = {x}});
}

Id Builder::permute(Id x, Ints order) {
  Shape permuted;
  for (const std::int64_t axis : order) {
    check_axis(axis, rank(x));
    permuted.push_back(shape(x)[axis]);
  }
  return add({.op = Op::permute,
              .dtype = dtype(x),
              .shape = permuted,
              .inputs = {x},
              .attributes = attr::Permute{std::move(order)}});
}

Id Builder::broadcast(Id x, Shape shape) {
  if (shape.size() > this->shape(x).size())
    x = reshape(x, followed_by(Shape(shape.size() - rank(x), 1), this->shape(x), 0));
  return add({.op = Op::broadcast, .dtype = dtype(x), .shape = std::move(shape), .inputs = {x}});
}

Id Builder::slice(Id x, Shape starts, Shape sizes, Ints steps) {
  Node node{.op = Op::slice,
            .dtype = dtype(x),
            .shape = std::move(sizes),
            .inputs = {x},
            .attributes = attr::Slice{std::move(steps)},
            .exprs = std::move(starts)};
  return is_idle_view(*this, node) ? x : add(std::move(node));
}

Id Builder::slice_axis(Id x, int axis, const Expr& start, const Expr& size, std::int64_t step) {
  check_axis(axis, rank(x));
  Shape starts(rank(x), 0);
  Shape sizes = shape(x);
  Ints steps(rank(x), 1);
  starts[axis] = start;
  sizes[axis] = size;
  steps[axis] = step;
  return slice(x, starts, sizes, steps);
}

Id Builder::window(Id x, int axis, const Expr& count, const Expr& size, std::int64_t stride, std::int64_t dilation) {
  check_axis(axis, rank(x));
  Shape sizes = shape(x);
  sizes[axis] = size;
  sizes.insert(sizes.begin() + axis, count);
  return add({.op = Op::window,
              .dtype = dtype(x),
              .shape = sizes,
              .inputs = {x},
              .attributes = attr::Window{axis, stride, dilation}});
}

Id Builder::pad(Id x, Shape before, const Shape& after, Id fill) {
  if (before == Shape(rank(x), 0) && after == before) return x;
  Shape sizes = shape(x);
  check_count(before.size(), sizes.size());
  check_count(after.size(), sizes.size());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] = before[axis] + sizes[axis] + after[axis];
  return add({.op = Op::pad, .dtype = dtype(x), .shape = sizes, .inputs = {x, fill}, .exprs = std::move(before)});
}

Id Builder::concat(std::vector<Id> parts, int axis) {
  if (parts.empty()) reject("there is nothing to concatenate");
  Shape sizes = shape(parts[0]);
  Expr total;
  for (const Id part : parts) {
    check_axis(axis, rank(part));
    total = total + shape(part)[axis];
    for (std::size_t i = 0; i < std::min(sizes.size(), shape(part).size()); ++i) {
      if (shape(part)[i].constant()) sizes[i] = shape(part)[i];
    }
  }
  sizes[axis] = total;
  return add(
      {.op = Op::concat, .dtype = dtype(parts[0]), .shape = sizes, .inputs = parts, .attributes = attr::Concat{axis}});
}

Id Builder::copy(Id x, std::int64_t row_alignment) {
  return add(
      {.op = Op::copy, .dtype = dtype(x), .shape = shape(x), .inputs = {x}, .attributes = attr::Copy{row_alignment}});
}

Id Builder::gather(Id data, std::vector<Id> indices) {
  if (indices.empty()) return data;
  indices = broadcast_together(std::move(indices));
  const Shape sizes = followed_by(shape(indices[0]), shape(data), indices.size());
  indices.insert(indices.begin(), data);
  return add({.op = Op::gather, .dtype = dtype(data), .shape = sizes, .inputs = indices});
}

Id Builder::scatter(Id data, std::vector<Id> indices, Id updates, Fn fn) {
  indices = broadcast_together(std::move(indices));
  indices.insert(indices.begin(), {data, updates});
  return add({.op = Op::scatter, .dtype = dtype(data), .shape = shape(data), .inputs = indices, .fn = fn});
}

Id Builder::update(Id data, Id rows, Id updates, std::int64_t output) {
  return add({.op = Op::update,
              .dtype = dtype(data),
              .shape = shape(data),
              .inputs = {data, updates, rows},
              .attributes = attr::Position{output}});
}

Id Builder::reduce(Fn fn, Id x, Ints axes, std::optional<DType> dtype) {
  if (axes.empty()) return cast(x, dtype.value_or(this->dtype(x)));
  std::ranges::sort(axes);
  Shape sizes = shape(x);
  for (const std::int64_t axis : axes) {
    check_axis(axis, rank(x));
    sizes[axis] = 1;
  }
  return add({.op = Op::reduce,
              .dtype = dtype.value_or(this->dtype(x)),
              .shape = sizes,
              .inputs = {x},
              .fn = fn,
              .attributes = attr::Reduce{axes}});
}

Id Builder::scan(Fn fn, Id x, bool from_end) {
  // The order is given here, since front ends already compute what depends on no input.
  attr::Scan scan;
  if (is_float(dtype(x)) && (fn == Fn::add || fn == Fn::mul))
    scan.order = {numerics_of(kNumericsVersion).scans.group, from_end};
  return add({.op = Op::scan, .dtype = dtype(x), .shape = shape(x), .inputs = {x}, .fn = fn, .attributes = scan});
}

Id Builder::sort(Id x, bool descending, const std::optional<Expr>& count) {
  check_axis(0, rank(x));
  Shape sizes = shape(x);
  if (count) sizes.back() = *count;
  return add(
      {.op = Op::sort, .dtype = DType::i64, .shape = sizes, .inputs = {x}, .attributes = attr::Sort{descending}});
}

Id Builder::suppress(Id boxes, Id scores, Id most, Id overlap_threshold, Id score_threshold, const Expr& width) {
  check_axis(2, rank(scores));
  return add({.op = Op::suppress,
              .dtype = DType::i64,
              .shape = {shape(scores)[0], shape(scores)[1], width},
              .inputs = {boxes, scores, most, overlap_threshold, score_threshold}});
}

Id Builder::pool_bins(Fn fn, Id x, Id images, Id bins, std::int64_t height, std::int64_t width) {
  check_axis(3, rank(x));
  check_axis(2, rank(bins));
  return add({.op = Op::pool_bins,
              .dtype = dtype(x),
              .shape = {shape(bins)[0], height, width, shape(x)[3]},
              .inputs = {x, images, bins},
              .fn = fn});
}

Id Builder::fft(Id x, bool inverse) {
  check_axis(1, rank(x));
  Shape sizes = shape(x);
  sizes[sizes.size() - 2] = 2;
  return add({.op = Op::fft, .dtype = dtype(x), .shape = sizes, .inputs = {x}, .attributes = attr::Fft{inverse}});
}

namespace {
DType product_type(DType operand) {
  return is_quantised_integer(operand) ? DType::i32 : operand == kFloat8 ? DType::f32 : operand;
}
}  // namespace

Id Builder::matmul(Id a, Id b) {
  if (rank(a) < 2 || rank(b) < 2) reject("a matrix product needs operands of two or more axes");
  if (rank(b) > 2) {
    const Shape batch = common_shape({shape(a).begin(), shape(a).end() - 2}, {shape(b).begin(), shape(b).end() - 2});
    a = broadcast(a, followed_by(batch, shape(a), rank(a) - 2));
    b = broadcast(b, followed_by(batch, shape(b), rank(b) - 2));
  }
  Shape sizes = shape(a);
  sizes.back() = shape(b).back();
  return add({.op = Op::matmul,
              .dtype = product_type(dtype(a)),
              .shape = sizes,
              .inputs = {a, b},
              .attributes = attr::Matmul{}});
}

Id Builder::conv(Id x, Id filter, const ConvGeometry& geometry, const Shape& out_space) {
  if (rank(x) < 3 || rank(filter) < 3) reject("a convolution needs operands of three or more axes");
  Shape sizes = followed_by({shape(x)[0]}, out_space, 0);
  sizes.push_back(shape(filter)[0]);
  check_count(geometry.strides.size(), out_space.size());
  return add({.op = Op::conv,
              .dtype = product_type(dtype(x)),
              .shape = sizes,
              .inputs = {x, filter},
              .attributes =
                  attr::Conv{.groups = geometry.groups, .strides = geometry.strides, .dilations = geometry.dilations},
              .exprs = geometry.padding});
}

Id Builder::attention(Id q, Id k, Id v, const std::vector<Id>& more, const attr::Attention& attributes) {
  Node node{.op = Op::attention, .dtype = dtype(q), .shape = shape(q), .inputs = {q, k, v}, .attributes = attributes};
  node.shape.back() = shape(v).back();
  node.inputs.insert(node.inputs.end(), more.begin(), more.end());
  return add(std::move(node));
}

Id Builder::paged_attention(Id q, Id keys, Id values, Id table, Id starts, Id pasts, std::int64_t window,
                            const attr::Attention& attributes) {
  return add({.op = Op::paged_attention,
              .dtype = dtype(q),
              .shape = shape(q),
              .inputs = {q, keys, values, table, starts, pasts},
              .attributes = attributes,
              .exprs = {window}});
}

Expr Builder::measure(Id x, std::string name, Bounds bounds) {
  const auto key = std::tuple(x, bounds.low, bounds.high);
  if (const auto found = measured_.find(key); found != measured_.end()) return found->second;
  const auto id = static_cast<std::int64_t>(graph_.symbols.size());
  Expr symbol = new_symbol(std::move(name), bounds);
  add({.op = Op::measure,
       .dtype = DType::i64,
       .inputs = {x},
       .attributes = attr::Measure{id},
       .exprs = {bounds.low, bounds.high}});
  return measured_[key] = symbol;
}

/// Appends the sizes of a result that may take the value of any of `candidates`.
void Builder::add_result_sizes(Node& node, const std::vector<const Node*>& candidates) {
  for (std::size_t axis = 0; axis < candidates[0]->shape.size(); ++axis) {
    const Expr& size = candidates[0]->shape[axis];
    const bool fixed = size.constant() && std::ranges::all_of(candidates, [&](const Node* source) {
                         return axis < source->shape.size() && source->shape[axis] == size;
                       });
    if (!fixed) node.as<attr::Control>().symbols.push_back(static_cast<std::int64_t>(graph_.symbols.size()));
    node.exprs.push_back(fixed ? size : new_symbol(format("size{}", graph_.symbols.size())));
  }
}

std::vector<Id> Builder::add_control(Node node) {
  const Id control = add(std::move(node));
  const Graph& body = *nodes_[control].bodies[0];
  std::vector<Id> results;
  results.reserve(body.outputs.size());
  for (std::int64_t i = 0; i < std::ssize(body.outputs); ++i) {
    results.push_back(add({.op = Op::result,
                           .dtype = body[body.outputs[i].id].dtype,
                           .shape = result_shape(nodes_[control], i),
                           .inputs = {control},
                           .attributes = attr::Position{i}}));
  }
  return results;
}

std::vector<Id> Builder::branch(Id condition, std::vector<Id> arguments, Graph if_true, Graph if_false) {
  if (if_true.outputs.size() != if_false.outputs.size()) reject("the two branches have different numbers of outputs");
  const auto first = std::make_shared<const Graph>(std::move(if_true));
  const auto second = std::make_shared<const Graph>(std::move(if_false));
  arguments.insert(arguments.begin(), condition);
  Node node{.op = Op::control, .inputs = arguments, .attributes = attr::Control{}, .bodies = {first, second}};
  for (std::size_t i = 0; i < first->outputs.size(); ++i)
    add_result_sizes(node, {&(*first)[first->outputs[i].id], &(*second)[second->outputs[i].id]});
  return add_control(std::move(node));
}

std::vector<Id> Builder::loop(std::vector<Id> arguments, Graph body, std::int64_t stacked) {
  if (body.outputs.size() > stacked + arguments.size()) reject("a loop's body has more outputs than inputs");
  const auto shared = std::make_shared<const Graph>(std::move(body));
  Node node{.op = Op::control,
            .inputs = std::move(arguments),
            .attributes = attr::Control{.is_loop = true, .stacked = stacked},
            .bodies = {shared}};
  for (std::int64_t i = 0; i < std::ssize(shared->outputs); ++i) {
    const Node* output = &(*shared)[shared->outputs[i].id];
    if (i >= stacked) {
      add_result_sizes(node, {output, &nodes_[node.inputs[i - stacked]]});
      continue;
    }
    node.as<attr::Control>().symbols.push_back(std::ssize(graph_.symbols));
    node.exprs.push_back(new_symbol(format("size{}", graph_.symbols.size())));
    add_result_sizes(node, {output});
  }
  return add_control(std::move(node));
}

std::vector<Id> Builder::repeat(const Expr& count, std::vector<Id> arguments, Graph body,
                                const std::vector<Shape>& slices) {
  const std::size_t carried = body.outputs.size() - slices.size();
  if (carried > arguments.size()) reject("a loop's body has more outputs than inputs");
  std::vector<Expr> sizes{count};
  for (const Shape& slice : slices) {
    sizes.push_back(count);
    sizes.insert(sizes.end(), slice.begin(), slice.end());
  }
  for (const Id start : std::span(arguments).first(carried))
    sizes.insert(sizes.end(), shape(start).begin(), shape(start).end());
  return add_control({.op = Op::control,
                      .inputs = std::move(arguments),
                      .attributes = attr::Control{.is_loop = true, .is_counted = true, .stacked = std::ssize(slices)},
                      .exprs = std::move(sizes),
                      .bodies = {std::make_shared<const Graph>(std::move(body))}});
}

Id Builder::softmax(Id x) { return add({.op = Op::softmax, .dtype = dtype(x), .shape = shape(x), .inputs = {x}}); }

Id Builder::layer_norm(Id x, Ints axes, double epsilon, std::optional<Id> scale, std::optional<Id> shift) {
  invariant(scale || !shift, "a layer norm has a shift but no scale");
  std::ranges::sort(axes);
  Node node{.op = Op::layer_norm,
            .dtype = dtype(x),
            .shape = shape(x),
            .inputs = {x},
            .attributes = attr::LayerNorm{axes, epsilon}};
  if (scale) node.inputs.push_back(broadcast(*scale, node.shape));
  if (shift) node.inputs.push_back(broadcast(*shift, node.shape));
  return add(std::move(node));
}

Id Builder::batch_norm(Id x, Id scale, Id shift, Id mean, Id variance, double epsilon) {
  return add({.op = Op::batch_norm,
              .dtype = dtype(x),
              .shape = shape(x),
              .inputs = {x, scale, shift, mean, variance},
              .attributes = attr::BatchNorm{epsilon}});
}

}  // namespace isobit::ir
