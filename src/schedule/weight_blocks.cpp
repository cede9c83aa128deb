#include "schedule/weight_blocks.hpp"

#include <algorithm>

#include "ir/weight_blocks.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Id;
using ir::Node;

/// With more, the products take longer than the weights' bytes, and the kernels for 16 bits are faster.
constexpr std::int64_t kMostRows = 64;

template <class Nodes>
bool is_expanded(const Nodes& nodes, const Node& node, const Traits& traits) {
  if (!ir::has_weight_blocks(node)) return false;
  const bool on_tensor_cores = traits.tensor_cores && is_half(nodes[node.inputs[0]].dtype) &&
                               ir::sum_order_of(node).summation == ir::Summation::tensor_core;
  return !on_tensor_cores || product(std::span(node.shape).first(node.shape.size() - 1)).bounds().high > kMostRows ||
         kBlockStage % ir::weight_blocks_of(nodes, node).length != 0;
}

/// Pads x[rows, columns, …] to `split`, whose first axes are those of the rows, and stores that in `order`.
Id stored_as(Builder& b, Id x, const Expr& rows, const Shape& split, const Ints& order) {
  const Shape shape = b.shape(x), zeros(shape.size(), 0);
  Shape after = zeros;
  after[0] = rows - shape[0];
  after[1] = mod(-shape[1], kBlockColumns);
  const Id padded = b.pad(x, zeros, after, b.scalar(b.dtype(x), 0));
  const Id stored = b.copy(b.permute(b.reshape(padded, split), order));
  return b.slice(b.reshape(b.permute(stored, ir::inverse_order(order)), b.shape(padded)), zeros, shape,
                 Ints(shape.size(), 1));
}

}  // namespace

ir::Graph expand_weight_blocks(ir::Graph graph, const Traits& traits) {
  if (std::ranges::none_of(graph.nodes, [&](const Node& node) { return is_expanded(graph, node, traits); }))
    return graph;
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    return b.add(is_expanded(b, node, traits) ? ir::without_weight_blocks(b, node) : std::move(node));
  });
}

void pack_weight_blocks(Builder& b, Node& matmul) {
  const auto [bits, length] = ir::weight_blocks_of(b, matmul);
  const Expr columns = matmul.shape.back(), blocks = b.shape(matmul.inputs[2])[0];
  const Expr groups = ceildiv(columns, kBlockColumns), chunks = ceildiv(blocks * length, kBlockChunk);
  const Id codes = stored_as(b, matmul.inputs[1], chunks * (kBlockChunk * bits / 8),
                             {chunks, 8, 4, bits / 4, groups, kBlockColumns}, {4, 0, 5, 2, 1, 3});
  const auto column = [&](int input) { return b.reshape(matmul.inputs[input], {blocks, columns, 1}); };
  const Id pairs =
      stored_as(b, b.concat({column(2), column(3)}, 2), blocks, {blocks, groups, kBlockColumns, 2}, {1, 0, 2, 3});
  const auto parameter = [&](int which) { return b.reshape(b.slice_axis(pairs, 2, which, 1), {1, blocks, columns}); };
  matmul.inputs = {matmul.inputs[0], b.reshape(codes, {1, b.shape(codes)[0], columns}), parameter(0), parameter(1)};
}

}  // namespace isobit::schedule
