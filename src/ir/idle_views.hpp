// Reshapes, slices and pads that show a tensor as it is. The builder's functions of those names add none, but
// Builder::add does.
//
// A front end leaves one where an operator does nothing at the sizes that it knows. Otherwise a pattern would match
// across that operator at fixed sizes, and not at open ones.
#pragma once

#include "ir/builder.hpp"

namespace isobit::ir {

template <class Nodes>
bool is_idle_view(const Nodes& nodes, const Node& node) {
  const bool may_be = node.op == Op::reshape || node.op == Op::slice || node.op == Op::pad;
  if (!may_be || node.shape != nodes[node.inputs[0]].shape || node.exprs != Shape(node.exprs.size(), 0)) return false;
  return node.op != Op::slice || node.as<attr::Slice>().steps == Ints(node.rank(), 1);
}

/// `op` is a reshape, a slice or a pad.
inline Id add_idle_view(Builder& b, Id x, Op op) {
  Node node{.op = op, .dtype = b.dtype(x), .shape = b.shape(x), .inputs = {x}};
  if (op != Op::reshape) node.exprs = Shape(node.rank(), 0);
  if (op == Op::slice) node.attributes = attr::Slice{Ints(node.rank(), 1)};
  if (op == Op::pad) node.inputs.push_back(b.scalar(node.dtype, 0));
  return b.add(std::move(node));
}

}  // namespace isobit::ir
