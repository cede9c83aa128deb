// Gives each sum of products the form that its recorded order and the arithmetic call for.
#include <algorithm>

#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Id;
using ir::Node;
using ir::Op;
using ir::TermOrder;

template <class Nodes>
bool suits_tensor_cores(const Nodes& nodes, const Node& node) {
  if (!ir::multiplies(node.op) || !is_half(nodes[node.inputs[0]].dtype)) return false;
  return node.op != Op::conv || term_order_of(node, nodes[node.inputs[1]].shape) != TermOrder::thin_groups;
}

/// A convolution whose patches do not overlap is a matmul of the rearranged image. Channels come first in its sum, as
/// they do in such an input.
Id multiply_patches(Builder& b, const Node& conv) {
  const int last = conv.rank() - 1;
  const Shape filter = b.shape(conv.inputs[1]);
  const Expr terms = product(std::span(filter).subspan(1));
  Shape before(conv.rank(), 0);
  Shape after(conv.rank(), 0);
  Shape split{conv.shape[0]};
  Ints order{0};
  for (int axis = 1; axis < last; ++axis) {
    before[axis] = conv.exprs[axis - 1];
    after[axis] = conv.shape[axis] * filter[axis] - before[axis] - b.shape(conv.inputs[0])[axis];
    split.insert(split.end(), {conv.shape[axis], filter[axis]});
    order.push_back(2 * axis - 1);
  }
  split.push_back(filter[last]);
  order.push_back(2 * last - 1);
  for (int axis = 1; axis < last; ++axis) order.push_back(std::int64_t{2} * axis);
  const Id whole = b.pad(conv.inputs[0], before, after, b.scalar(b.dtype(conv.inputs[0]), 0));
  Shape rows = conv.shape;
  rows.back() = terms;
  const Id patches = b.reshape(b.permute(b.reshape(whole, split), order), rows);
  const Id weights = b.reshape(b.permute(conv.inputs[1], ir::moved_axis(conv.rank(), last, 1)), {filter[0], terms});
  return b.add({.op = Op::matmul,
                .dtype = conv.dtype,
                .shape = conv.shape,
                .inputs = {patches, b.permute(weights, {1, 0})},
                .attributes = ir::attr::Matmul{ir::sum_order_of(conv)}});
}

/// With few channels, as in an RGB stem, a row of the filter becomes one tap. In memory the pixels of a row are
/// adjacent, so the new input is a view. On tensor cores, zero channels make each window start at a multiple of 8.
Id merge_filter_rows(Builder& b, Node node) {
  const int last = node.rank() - 1;
  const int width = last - 1;
  const ir::ConvGeometry geometry = ir::geometry_of(node);
  const Ints filter = evaluate(b.shape(node.inputs[1]), {});
  const std::int64_t stride = geometry.strides.back();
  std::int64_t channels = filter[last];
  while (ir::sum_order_of(node).summation == ir::Summation::tensor_core &&
         stride * channels % ir::kChannelsPerLoad != 0)
    ++channels;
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
  node.as<ir::attr::Conv>().strides.back() = 1;
  node.as<ir::attr::Conv>().terms = TermOrder::taps;
  return b.add(std::move(node));
}

}  // namespace

ir::Graph apply_arithmetic(ir::Graph graph, bool tensor_cores, bool keeps_float32_attention,
                           const ir::Numerics& numerics) {
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    ir::rewrite_bodies(node, [&](ir::Graph body) {
      return apply_arithmetic(std::move(body), tensor_cores, keeps_float32_attention, numerics);
    });
    const bool on_tensor_cores = tensor_cores && suits_tensor_cores(b, node);
    const ir::Summation summation = on_tensor_cores ? ir::Summation::tensor_core : ir::Summation::fma;
    if (node.op == Op::attention) {
      node.as<ir::attr::Attention>().order.summation = summation;
      return add_attention(b, std::move(node), numerics, keeps_float32_attention);
    }
    if (node.op == Op::matmul || node.op == Op::conv) ir::sum_order_of(node).summation = summation;
    if (node.op != Op::conv) return b.add(std::move(node));
    const TermOrder terms = term_order_of(node, b.shape(node.inputs[1]));
    if (terms == TermOrder::patches) return multiply_patches(b, node);
    return terms == TermOrder::filter_rows ? merge_filter_rows(b, std::move(node)) : b.add(std::move(node));
  });
}

bool uses_tensor_cores(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return suits_tensor_cores(graph, node) ||
           std::ranges::any_of(node.bodies, [](const auto& body) { return uses_tensor_cores(*body); });
  });
}

}  // namespace isobit::canonical
