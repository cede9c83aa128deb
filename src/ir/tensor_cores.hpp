// How each architecture's tensor cores add floats. docs/numerics.md gives the rule, and the evidence for its values.
#pragma once

#include <array>
#include <optional>

#include "base/tensor.hpp"

namespace isobit::ir {

/// One step adds a block of exact products and the accumulator.
struct TensorCoreRule {
  /// float32 stands for TF32.
  DType operands;
  int block;
  /// Each term is truncated to this many bits below the largest exponent of them all, or below `least_exponent`.
  int aligned_bits, least_exponent;
  /// Their exact sum is truncated to this many bits of fraction.
  int result_bits = 23;

  bool operator==(const TensorCoreRule&) const = default;
};

/// Those that have a rule, as 10 * major + minor.
inline constexpr std::array kModelledArchitectures{80, 86, 89, 90, 100, 120};

/// Nothing if it is not known.
std::optional<TensorCoreRule> tensor_core_rule(std::int64_t architecture, DType operands);

/// Whether attention's powers of 2 are those of Hopper's instruction, rather than of a polynomial.
constexpr bool has_hopper_exp2(std::int64_t architecture) { return architecture >= 90; }

/// Whether float8 products are taken as such. Elsewhere their operands are widened to float16.
constexpr bool multiplies_float8(std::int64_t architecture) { return architecture == 90; }

}  // namespace isobit::ir
