#include "canonical/match.hpp"

#include <algorithm>
#include <cmath>

namespace isobit::canonical {

using ir::Fn;
using ir::Id;
using ir::Op;

namespace {

template <class NumberOf>
std::optional<Scaled> match_scaled_by(const ir::Builder& b, Id id, NumberOf number) {
  if (const auto product = match_either(b, id, Fn::mul, [&](Id x) { return number(x).has_value(); }))
    return Scaled{product->second, number(product->first).value_or(1)};
  if (!b[id].is(Fn::div)) return std::nullopt;
  const std::optional<double> divisor = number(b[id].inputs[1]);
  if (!divisor) return std::nullopt;
  return Scaled{b[id].inputs[0], 1 / *divisor};
}

}  // namespace

bool is_close(double found, double wanted, DType dtype) {
  const double spacing = dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 0x1p-22;
  return std::abs(found - wanted) <= spacing * std::abs(wanted);
}

bool is_number(const ir::Builder& b, Id id, double value) { return ir::uniform_value(b, id) == value; }

std::optional<Scaled> match_scaled(const ir::Builder& b, Id id) {
  return match_scaled_by(b, id, [&](Id x) { return ir::uniform_value(b, x); });
}

std::optional<Scaled> Factors::match_scaled(const ir::Builder& b, Id id) {
  return match_scaled_by(b, id, [&](Id x) { return number(b, x); });
}

std::optional<double> Factors::number(const ir::Builder& b, Id id) {
  id = ir::base_of(b, id);
  if (b[id].op == Op::constant) return ir::uniform_value(b, id);
  if (product(b.shape(id)) != 1 || !input_free_.contains(b, id)) return std::nullopt;
  const auto [entry, is_new] = known_.try_emplace(id);
  if (!is_new) return entry->second;
  const ir::Graph formula = b.extract({id});
  // A tensor of positions or a part of a table has one element only at some sizes.
  const auto is_arithmetic = [](const ir::Node& node) {
    const bool is_elementwise = node.op == Op::map || node.op == Op::reshape || node.op == Op::constant;
    return is_elementwise && product(node.shape) == 1;
  };
  if (std::ranges::all_of(formula.nodes, is_arithmetic)) entry->second = real_at(evaluate_(formula)[0], 0);
  return entry->second;
}

}  // namespace isobit::canonical
