#include "canonical/match.hpp"

#include <algorithm>
#include <cmath>

namespace isobit::canonical {

using ir::Fn;
using ir::Id;
using ir::Op;

bool Constants::contains(const ir::Builder& b, Id id) {
  for (auto next = static_cast<Id>(known_.size()); next <= id; ++next) {
    const ir::Node& node = b[next];
    known_.push_back(node.inputs.empty() ? node.op == Op::constant : std::ranges::all_of(node.inputs, [&](Id input) {
      return static_cast<bool>(known_[input]);
    }));
  }
  return known_[id];
}

bool is_close(double found, double wanted, DType dtype) {
  const double spacing = dtype == DType::bf16 ? 0x1p-7 : dtype == DType::f16 ? 0x1p-10 : 0x1p-22;
  return std::abs(found - wanted) <= spacing * std::abs(wanted);
}

bool is_number(const ir::Builder& b, Id id, double value) { return ir::uniform_value(b, id) == value; }

std::optional<Scaled> match_scaled(const ir::Builder& b, Id id) {
  if (const auto product = match_either(b, id, Fn::mul, [&](Id x) { return ir::uniform_value(b, x).has_value(); })) {
    return Scaled{product->second, ir::uniform_value(b, product->first).value_or(1)};
  }
  if (!b[id].is(Fn::div)) return std::nullopt;
  const std::optional<double> divisor = ir::uniform_value(b, b[id].inputs[1]);
  if (!divisor) return std::nullopt;
  return Scaled{b[id].inputs[0], 1 / *divisor};
}

}  // namespace isobit::canonical
