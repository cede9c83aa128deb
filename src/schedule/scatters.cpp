#include "schedule/scatters.hpp"

#include <algorithm>

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;

/// The row that each update reaches, among those of the indexed axes; or the number of rows if it is dropped.
Id targets_of(Builder& b, std::span<const Id> indices, std::span<const Expr> sizes) {
  const auto number = [&](const Expr& value) { return b.sizes({value}, {}); };
  Id row = number(0), inside = b.integer(DType::boolean, 1);
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    const Id size = number(sizes[axis]), given = indices[axis];
    const Id index = b.map(Fn::select, {b.map(Fn::less, {given, number(0)}), b.map(Fn::add, {given, size}), given});
    const Id fits = b.map(Fn::bit_and, {b.map(Fn::less_equal, {number(0), index}), b.map(Fn::less, {index, size})});
    inside = axis == 0 ? fits : b.map(Fn::bit_and, {inside, fits});
    row = axis == 0 ? index : b.map(Fn::add, {b.map(Fn::mul, {row, size}), index});
  }
  return b.map(Fn::select, {inside, row, number(product(sizes))});
}

/// A sort takes one pass for each byte of its keys.
DType narrowest_for(const Expr& largest) {
  const std::int64_t high = largest.bounds().high;
  return high <= 0xff ? DType::u8 : high <= 0xffff ? DType::u16 : high <= 0xffffffff ? DType::u32 : DType::i64;
}

Id sorted_scatter(Builder& b, const ir::Node& node) {
  const std::span indices = std::span(node.inputs).subspan(2);
  const std::span indexed = std::span(node.shape).first(indices.size());
  const Expr rows = product(indexed), length = product(std::span(node.shape).subspan(indices.size()));
  const Expr count = product(b.shape(indices[0]));
  Id targets = b.reshape(targets_of(b, indices, indexed), {count});
  Id updates = b.reshape(node.inputs[1], {count, length});
  if (count.bounds().high > 1) {
    const Id keys = b.cast(targets, narrowest_for(rows));
    const Id order = b.sort(keys, false);
    targets = b.cast(b.gather(keys, {order}), DType::i64);
    updates = b.gather(updates, {order});
  }
  return b.reshape(b.scatter(b.reshape(node.inputs[0], {rows, length}), {targets}, updates, node.fn), node.shape);
}

}  // namespace

ir::Graph with_sorted_scatters(ir::Graph graph) {
  if (std::ranges::count(graph.nodes, ir::Op::scatter, &ir::Node::op) == 0) return graph;
  return ir::rewrite(std::move(graph), [](Builder& b, ir::Node node, Id) {
    return node.op == ir::Op::scatter ? sorted_scatter(b, node) : b.add(std::move(node));
  });
}

}  // namespace isobit::schedule
