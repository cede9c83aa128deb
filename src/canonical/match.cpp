#include "canonical/match.hpp"

#include <algorithm>
#include <cmath>

namespace isobit::canonical {

using ir::Fn;
using ir::Id;
using ir::Op;

bool is_close(double found, double wanted, DType dtype) {
  const double spacing = dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 0x1p-22;
  return std::abs(found - wanted) <= spacing * std::abs(wanted);
}

bool is_number(const ir::Builder& b, Id id, double value) { return ir::uniform_value(b, id) == value; }

std::optional<Scaled> match_scaled(const ir::Builder& b, Id id) {
  if (const auto product = match_either(b, id, Fn::mul, [&](Id x) { return ir::uniform_value(b, x).has_value(); }))
    return Scaled{product->second, ir::uniform_value(b, product->first).value_or(1)};
  if (!b[id].is(Fn::div)) return std::nullopt;
  const std::optional<double> divisor = ir::uniform_value(b, b[id].inputs[1]);
  if (!divisor) return std::nullopt;
  return Scaled{b[id].inputs[0], 1 / *divisor};
}

std::optional<Factor> Factors::match(const ir::Builder& b, Id id) {
  if (const auto product = match_either(b, id, Fn::mul, [&](Id x) { return find(b, x).is_number; }))
    return Factor{product->second, ir::base_of(b, product->first), false, number(b, product->first)};
  if (!b[id].is(Fn::div) || !find(b, b[id].inputs[1]).is_number) return std::nullopt;
  const std::optional<double> divisor = number(b, b[id].inputs[1]);
  return Factor{b[id].inputs[0], ir::base_of(b, b[id].inputs[1]), true,
                divisor ? std::optional(1 / *divisor) : std::nullopt};
}

Factors::Found Factors::find(const ir::Builder& b, Id id) {
  id = ir::base_of(b, id);
  if (product(b.shape(id)) != 1 || !input_free_.contains(b, id)) return {};
  if (b[id].op == Op::constant) return {true, ir::uniform_value(b, id)};
  const auto [entry, is_new] = known_.try_emplace(id);
  Found& found = entry->second;
  if (!is_new) return found;
  const ir::Graph formula = b.extract({id});
  // A tensor of positions or a part of a table has one element only at some sizes.
  found.is_number = std::ranges::all_of(formula.nodes, [](const ir::Node& node) {
    return (node.op == Op::map || node.op == Op::reshape || node.op == Op::constant || node.op == Op::sizes) &&
           product(node.shape) == 1;
  });
  if (found.is_number && std::ranges::count(formula.nodes, Op::sizes, &ir::Node::op) == 0)
    found.value = real_at(evaluate_(formula)[0], 0);
  return found;
}

}  // namespace isobit::canonical
