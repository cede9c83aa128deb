// Decides how each sum of products is ordered. Only the operands' types and the filter's geometry enter.
#include <algorithm>

#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

/// Eight 16-bit values are the 16 bytes by which tensor cores' operands move.
constexpr std::int64_t kChannelsPerLoad = 8;

template <class Nodes>
bool suits_tensor_cores(const Nodes& nodes, const Node& node) {
  if (node.op < Op::matmul || node.op > Op::attention || !is_half(nodes[node.inputs[0]].dtype)) return false;
  // Thin groups, depthwise ones above all, would leave a block of 16 nearly empty.
  return node.op != Op::conv || node.ints[1] == 1 ||
         nodes[node.inputs[1]].shape.back().bounds().low >= kChannelsPerLoad;
}

Id spell_out_attention(Builder& b, const Node& node) {
  const auto product = [&](Id left, Id right) {
    Node sum = b[b.matmul(left, right)];
    sum.dtype = DType::f32;
    return b.add(std::move(sum));
  };
  const int last = node.rank() - 1;
  const Id raw = product(node.inputs[0], b.permute(node.inputs[1], ir::moved_axis(node.rank(), last, last - 1)));
  const Id scale = b.scalar(DType::f32, node.reals[0]);
  std::vector<Id> biases(node.inputs.begin() + 3, node.inputs.end());
  if (biases.size() == 2) biases = {b.map(Fn::add, biases, DType::f32)};
  const Id scores = biases.empty() ? b.map(Fn::mul, {raw, scale}) : b.map(Fn::fma, {raw, scale, biases[0]}, DType::f32);
  Id weights = lower_softmax(b, scores, node.dtype);
  if (node.ints[0] != 0) weights = b.map(Fn::select, {b.map(Fn::is_nan, {weights}), b.scalar(node.dtype, 0), weights});
  return b.cast(product(weights, node.inputs[2]), node.dtype);
}

/// Whether a convolution cuts an image of few channels into patches that do not overlap.
bool takes_patches(const Builder& b, const Node& conv) {
  const ir::ConvGeometry geometry = ir::geometry_of(conv);
  const Ints filter = evaluate(b.shape(conv.inputs[1]), {});
  const auto is = [](const auto& values, std::int64_t wanted) {
    return std::ranges::all_of(values, [&](const auto& value) { return value == wanted; });
  };
  return geometry.groups == 1 && filter.back() <= kChannelsPerLoad && 2 * filter.size() - 2 <= ir::kHighestRank &&
         is(geometry.dilations, 1) && is(geometry.padding, 0) &&
         std::equal(geometry.strides.begin(), geometry.strides.end(), filter.begin() + 1);
}

/// It is then a matmul of the rearranged image. Channels come first in its sum, as they do in such an input.
Id multiply_patches(Builder& b, const Node& conv) {
  const int last = conv.rank() - 1;
  const Shape filter = b.shape(conv.inputs[1]);
  const Expr terms = product(std::span(filter).subspan(1));
  Shape after(conv.rank(), 0);
  Shape split{conv.shape[0]};
  Ints order{0};
  for (int axis = 1; axis < last; ++axis) {
    after[axis] = conv.shape[axis] * filter[axis] - b.shape(conv.inputs[0])[axis];
    split.insert(split.end(), {conv.shape[axis], filter[axis]});
    order.push_back(2 * axis - 1);
  }
  split.push_back(filter[last]);
  order.push_back(2 * last - 1);
  for (int axis = 1; axis < last; ++axis) order.push_back(std::int64_t{2} * axis);
  const Id whole = b.pad(conv.inputs[0], Shape(conv.rank(), 0), after, b.scalar(b.dtype(conv.inputs[0]), 0));
  Shape rows = conv.shape;
  rows.back() = terms;
  const Id patches = b.reshape(b.permute(b.reshape(whole, split), order), rows);
  const Id weights = b.reshape(b.permute(conv.inputs[1], ir::moved_axis(conv.rank(), last, 1)), {filter[0], terms});
  return b.add({.op = Op::matmul,
                .dtype = conv.dtype,
                .shape = conv.shape,
                .inputs = {patches, b.permute(weights, {1, 0})},
                .ints = {conv.ints[0]}});
}

/// With few channels, as in an RGB stem, a row of the filter becomes one tap. In memory the pixels of a row are
/// adjacent, so the new input is a view. On tensor cores, zero channels make each window start at a multiple of 8.
Id merge_filter_rows(Builder& b, Node node) {
  const int last = node.rank() - 1;
  const int width = last - 1;
  const ir::ConvGeometry geometry = ir::geometry_of(node);
  const Ints filter = evaluate(b.shape(node.inputs[1]), {});
  const std::int64_t stride = geometry.strides.back();
  if (geometry.groups != 1 || filter[last] > kChannelsPerLoad || filter[width] <= 1 || geometry.dilations.back() != 1)
    return b.add(std::move(node));

  std::int64_t channels = filter[last];
  while (ir::summation_of(node) == ir::Summation::tensor_core && stride * channels % kChannelsPerLoad != 0) ++channels;
  const Id zero = b.scalar(b.dtype(node.inputs[0]), 0);
  const auto merged = [&](Id x) {
    Shape shape(b.shape(x).begin(), b.shape(x).end() - 1);
    shape.back() = filter[width] * channels;
    return b.reshape(x, shape);
  };

  Shape before(node.rank(), 0);
  Shape after(node.rank(), 0);
  after[last] = channels - filter[last];
  const Id rows = merged(b.pad(node.inputs[1], before, after, zero));
  Shape filter_shape = b.shape(rows);
  filter_shape.insert(filter_shape.end() - 1, 1);

  const Expr& count = node.shape[width];
  before[width] = geometry.padding.back();
  after[width] =
      (count - 1 + ceil_div(filter[width], stride)) * stride - before[width] - b.shape(node.inputs[0])[width];
  const Id padded = b.copy(b.pad(node.inputs[0], before, after, zero));
  node.inputs = {merged(b.window(padded, width, count, filter[width], stride, 1)), b.reshape(rows, filter_shape)};
  node.exprs.back() = 0;
  node.ints[1 + geometry.strides.size()] = 1;
  return b.add(std::move(node));
}

}  // namespace

ir::Graph apply_arithmetic(ir::Graph graph, bool tensor_cores, bool keeps_float32_attention) {
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    rewrite_bodies(
        node, [&](const ir::Graph& body) { return apply_arithmetic(body, tensor_cores, keeps_float32_attention); });
    const bool on_tensor_cores = tensor_cores && suits_tensor_cores(b, node);
    if (node.op == Op::attention && !on_tensor_cores) {
      const bool is_float32 = std::ranges::all_of(node.inputs, [&](Id input) { return b.dtype(input) == DType::f32; });
      if (!keeps_float32_attention || !is_float32 || node.dtype != DType::f32) return spell_out_attention(b, node);
    }
    if (node.op == Op::matmul || node.op == Op::conv) {
      node.ints[0] = static_cast<std::int64_t>(on_tensor_cores ? ir::Summation::tensor_core : ir::Summation::fma);
    }
    if (node.op != Op::conv) return b.add(std::move(node));
    return takes_patches(b, node) ? multiply_patches(b, node) : merge_filter_rows(b, std::move(node));
  });
}

bool uses_tensor_cores(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return suits_tensor_cores(graph, node) ||
           std::ranges::any_of(node.bodies, [](const auto& body) { return uses_tensor_cores(*body); });
  });
}

}  // namespace isobit::canonical
