#include "ir/tensor_cores.hpp"

#include <algorithm>

namespace isobit::ir {

std::optional<TensorCoreRule> tensor_core_rule(std::int64_t architecture, DType operands) {
  if (std::ranges::count(kModelledArchitectures, architecture) == 0) return std::nullopt;
  const bool is_older = architecture < 90;
  TensorCoreRule rule{.operands = operands,
                      .block = (is_older ? 16 : 32) / static_cast<int>(size_of(operands)),
                      .aligned_bits = is_older ? 24 : 25,
                      .least_exponent = is_older ? -132 : -133};
  if (is_half(operands) || operands == DType::f32) return rule;
  if (operands != kFloat8 || (architecture != 89 && architecture != 90)) return std::nullopt;
  rule.aligned_bits = rule.result_bits = 13;
  return rule;
}

}  // namespace isobit::ir
