// Gives each sum of products the form that its recorded order and the arithmetic call for.
#include <algorithm>
#include <utility>

#include "canonical/passes.hpp"
#include "ir/tensor_cores.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Id;
using ir::Node;
using ir::Op;
using ir::TermOrder;

template <class Nodes>
bool has_thin_groups(const Nodes& nodes, const Node& node) {
  return node.op == Op::conv && term_order_of(node, nodes[node.inputs[1]].shape) == TermOrder::thin_groups;
}

template <class Nodes>
bool suits_tensor_cores(const Nodes& nodes, const Node& node) {
  if (!ir::multiplies(node.op) || has_thin_groups(nodes, node)) return false;
  const DType operands = nodes[node.inputs[0]].dtype;
  return is_half(operands) || operands == kFloat8 ||
         ((node.op == Op::matmul || node.op == Op::conv) && ir::sum_order_of(node).allows_tf32);
}

/// Only a matmul with a matrix of fixed depth is sure to have a kernel.
template <class Nodes>
bool is_float8_matmul(const Nodes& nodes, const Node& node) {
  if (node.op != Op::matmul) return false;
  const Node& b = nodes[node.inputs[1]];
  return b.dtype == kFloat8 && b.rank() == 2 && b.shape[0].constant().value_or(0) > 0;
}

ir::Summation summation_for(const Builder& b, const Node& node, const Arithmetic& arithmetic) {
  // So many products of bytes add up to less than 2^24, so FMAs are exact too.
  constexpr std::int64_t kMostExactTerms = 512;
  if (!is_quantised_integer(b.dtype(node.inputs[0])))
    return arithmetic.architecture != 0 && suits_tensor_cores(b, node) ? ir::Summation::tensor_core
                                                                       : ir::Summation::fma;
  const bool is_short = has_thin_groups(b, node) &&
                        product(std::span(b.shape(node.inputs[1])).subspan(1)).bounds().high <= kMostExactTerms;
  return is_short ? ir::Summation::fma : ir::Summation::exact;
}

template <class Predicate>
bool has_node(const ir::Graph& graph, const Predicate& holds) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return holds(graph, node) ||
           std::ranges::any_of(node.bodies, [&](const auto& body) { return has_node(*body, holds); });
  });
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
/// adjacent, so the new input is a view. Zero channels make each window start at a multiple of `alignment` bytes.
Id merge_filter_rows(Builder& b, Node node, std::int64_t alignment) {
  const int last = node.rank() - 1;
  const int width = last - 1;
  const ir::ConvGeometry geometry = ir::geometry_of(node);
  const Ints filter = evaluate(b.shape(node.inputs[1]), {});
  const std::int64_t stride = geometry.strides.back();
  std::int64_t channels = filter[last];
  while (stride * channels * static_cast<std::int64_t>(size_of(b.dtype(node.inputs[0]))) % alignment != 0) ++channels;
  const auto zero = [&](int input) { return b.scalar(b.dtype(node.inputs[input]), 0); };
  const auto merged = [&](Id x) {
    Shape shape(b.shape(x).begin(), b.shape(x).end() - 1);
    shape.back() = filter[width] * channels;
    return b.reshape(x, shape);
  };

  Shape before(node.rank(), 0);
  Shape after(node.rank(), 0);
  after[last] = channels - filter[last];
  const Id rows = merged(b.pad(node.inputs[1], before, after, zero(1)));
  Shape filter_shape = b.shape(rows);
  filter_shape.insert(filter_shape.end() - 1, 1);

  const Expr& count = node.shape[width];
  before[width] = geometry.padding.back();
  after[width] =
      (count - 1 + ceil_div(filter[width], stride)) * stride - before[width] - b.shape(node.inputs[0])[width];
  const Id padded = b.copy(b.pad(node.inputs[0], before, after, zero(0)));
  node.inputs = {merged(b.window(padded, width, count, filter[width], stride, 1)), b.reshape(rows, filter_shape)};
  node.exprs.back() = 0;
  node.as<ir::attr::Conv>().strides.back() = 1;
  node.as<ir::attr::Conv>().terms = TermOrder::taps;
  return b.add(std::move(node));
}

/// A sum of integers may take its terms in any order. So the rows that a stride passes become channels, which fill the
/// room that alignment would leave to zeros.
Node with_strided_rows_as_channels(Builder& b, Node conv) {
  const int height = conv.rank() - 3;
  auto& geometry = conv.as<ir::attr::Conv>();
  const std::int64_t stride = std::exchange(geometry.strides[height - 1], 1);
  const Expr taps = ceildiv(b.shape(conv.inputs[1])[height], stride);
  const auto folded = [&](Id x, const Expr& padding, const Expr& rows) {
    Shape shape = b.shape(x), before(conv.rank(), 0), after(conv.rank(), 0);
    before[height] = padding;
    after[height] = rows * stride - padding - shape[height];
    shape[height] = rows;
    Shape split = shape;
    split.insert(split.begin() + height + 1, stride);
    shape.back() = shape.back() * stride;
    const Id whole = b.reshape(b.pad(x, before, after, b.scalar(b.dtype(x), 0)), split);
    return b.reshape(b.permute(whole, ir::moved_axis(conv.rank() + 1, height + 1, height + 2)), shape);
  };
  conv.inputs = {
      folded(conv.inputs[0], std::exchange(conv.exprs[height - 1], 0), max(conv.shape[height] + taps - 1, 0)),
      folded(conv.inputs[1], 0, taps)};
  return conv;
}

Id add_filter_rows(Builder& b, Node conv, const Arithmetic& arithmetic) {
  const ir::Summation summation = ir::sum_order_of(conv).summation;
  if (summation != ir::Summation::exact)
    return merge_filter_rows(b, std::move(conv), summation == ir::Summation::fma ? 1 : ir::kBytesPerLoad);
  const ir::ConvGeometry geometry = ir::geometry_of(conv);
  const bool has_room = conv.rank() == 4 && geometry.strides[0] > 1 && geometry.dilations[0] == 1 &&
                        b.shape(conv.inputs[1]).back().bounds().high * geometry.strides[0] * geometry.strides[1] <=
                            arithmetic.integer_alignment;
  if (has_room) conv = with_strided_rows_as_channels(b, std::move(conv));
  return merge_filter_rows(b, std::move(conv), arithmetic.integer_alignment);
}

}  // namespace

ir::Graph apply_arithmetic(ir::Graph graph, const Arithmetic& arithmetic, const ir::Numerics& numerics) {
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    ir::rewrite_bodies(node, [&](ir::Graph body) { return apply_arithmetic(std::move(body), arithmetic, numerics); });
    if (!ir::multiplies(node.op)) return b.add(std::move(node));
    const auto decide = [&](auto& order) {
      order.summation = summation_for(b, node, arithmetic);
      if (order.summation == ir::Summation::tensor_core) order.architecture = arithmetic.architecture;
    };
    if (node.op == Op::attention) {
      decide(node.as<ir::attr::Attention>().order);
      return add_attention(b, std::move(node), numerics, arithmetic.keeps_float32_attention);
    }
    if (node.op == Op::paged_attention) {
      decide(node.as<ir::attr::Attention>().order);
      return b.add(std::move(node));
    }
    if (b.dtype(node.inputs[0]) == kFloat8 &&
        !(ir::multiplies_float8(arithmetic.architecture) && is_float8_matmul(b, node))) {
      for (Id& x : node.inputs) x = ir::replay_views(b, x, ir::base_of(b, x), b.cast(ir::base_of(b, x), DType::f16));
    }
    decide(ir::sum_order_of(node));
    if (node.op != Op::conv) return b.add(std::move(node));
    const TermOrder terms = term_order_of(node, b.shape(node.inputs[1]));
    if (terms == TermOrder::patches) return multiply_patches(b, node);
    return terms == TermOrder::filter_rows ? add_filter_rows(b, std::move(node), arithmetic) : b.add(std::move(node));
  });
}

bool uses_tensor_cores(const ir::Graph& graph) { return has_node(graph, suits_tensor_cores<ir::Graph>); }

bool has_float8_products(const ir::Graph& graph) { return has_node(graph, is_float8_matmul<ir::Graph>); }

}  // namespace isobit::canonical
