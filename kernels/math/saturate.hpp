// From floating point to an integer of 1 to 64 bits: truncates, saturates to that width, and gives 0 for NaN.
#pragma once

#include "math/format.hpp"

namespace isobit::math {

ISOBIT_FN i64 to_signed(double x, int bits) {
  const double limit = detail::power_of_two<double>(bits - 1);
  const i64 largest = i64((u64(1) << (bits - 1)) - 1);
  if (abs(x) < limit) return i64(x);
  if (is_nan(x)) return 0;
  return x > 0 ? largest : -largest - 1;
}

ISOBIT_FN u64 to_unsigned(double x, int bits) {
  if (x >= detail::power_of_two<double>(bits)) return ~u64(0) >> (64 - bits);
  return x > 0 ? u64(x) : 0;
}

}  // namespace isobit::math
