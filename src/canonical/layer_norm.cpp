// Layer norm as exporters spell it before opset 17, and the scale and shift that follow one.
#include "canonical/match.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Op;

/// Whether a tensor is the number `count`, as a literal or as a size.
bool is_count(const Builder& b, Id id, const Expr& count) {
  id = ir::base_of(b, id);
  while (b[id].is(Fn::cast) && !is_half(b.dtype(id))) id = ir::base_of(b, b[id].inputs[0]);
  if (b[id].op == Op::sizes) return b[id].exprs == Shape{count};
  return count.constant() && is_number(b, id, static_cast<double>(count.constant().value_or(0)));
}

/// Whether `id` is a layer norm, or a broadcast of one, which may stand here only because sizes are open.
bool is_norm(const Builder& b, Id id, std::size_t operands) {
  const ir::Node& norm = b[before_broadcast(b, id)];
  return norm.op == Op::layer_norm && norm.inputs.size() == operands;
}

/// The sum that `id` divides by its number of terms.
const ir::Node* match_mean(const Builder& b, Id id) {
  if (!b[id].is(Fn::div)) return nullptr;
  const ir::Node& sum = b[b[id].inputs[0]];
  if (sum.op != Op::reduce || sum.fn != Fn::add) return nullptr;
  Expr count = 1;
  for (const std::int64_t axis : sum.as<ir::attr::Reduce>().axes) count = count * b.shape(sum.inputs[0])[axis];
  return is_count(b, b[id].inputs[1], count) ? &sum : nullptr;
}

/// centred / deviation
std::optional<Id> match_quotient(Builder& b, Id centred, Id deviation, DType dtype) {
  if (!b[centred].is(Fn::sub) || !b[deviation].is(Fn::sqrt)) return std::nullopt;
  const Id x = b[centred].inputs[0];
  const ir::Node* sum = match_mean(b, before_broadcast(b, b[centred].inputs[1]));
  const auto shifted =
      match_either(b, b[deviation].inputs[0], Fn::add, [&](Id id) { return ir::uniform_value(b, id).has_value(); });
  if (sum == nullptr || sum->inputs[0] != x || !shifted) return std::nullopt;
  const ir::Node* squares = match_mean(b, shifted->second);
  if (squares == nullptr || squares->as<ir::attr::Reduce>().axes != sum->as<ir::attr::Reduce>().axes)
    return std::nullopt;
  const ir::Node& square = b[squares->inputs[0]];
  if (!square.is(Fn::mul) || square.inputs[0] != square.inputs[1] || before_widening(b, square.inputs[0]) != centred)
    return std::nullopt;
  if (b.dtype(x) != dtype) return std::nullopt;
  return b.layer_norm(x, sum->as<ir::attr::Reduce>().axes, ir::uniform_value(b, shifted->first).value_or(0));
}

}  // namespace

std::optional<Id> recognise_layer_norm(Builder& b, Id id, InputFree& input_free) {
  const ir::Node& node = b[id];
  if (node.is(Fn::div)) return match_quotient(b, node.inputs[0], before_broadcast(b, node.inputs[1]), node.dtype);
  if (!node.is(Fn::mul) && !node.is(Fn::add)) return std::nullopt;

  if (const auto product = match_either(b, id, Fn::mul, [&](Id x) { return b[x].is(Fn::sub); })) {
    const ir::Node& inverse = b[before_broadcast(b, product->second)];
    if (inverse.is(Fn::div) && is_number(b, inverse.inputs[0], 1))
      return match_quotient(b, product->first, inverse.inputs[1], node.dtype);
  }
  const std::size_t operands_so_far = node.is(Fn::mul) ? 1 : 2;
  const auto affine = match_either(b, id, node.fn, [&](Id x) { return is_norm(b, x, operands_so_far); });
  if (!affine || !input_free.contains(b, affine->second) || b.dtype(affine->first) != node.dtype) return std::nullopt;
  ir::Node norm = b[before_broadcast(b, affine->first)];
  norm.shape = node.shape;
  for (Id& input : norm.inputs) input = b.broadcast(input, node.shape);
  norm.inputs.push_back(affine->second);
  return b.add(std::move(norm));
}

}  // namespace isobit::canonical
