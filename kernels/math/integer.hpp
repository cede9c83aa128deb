// Integer operations. Each is defined for every operand, and results wrap modulo 2^64.
#pragma once

#include "math/bits.hpp"

namespace isobit::math {

ISOBIT_FN u64 neg(u64 x) { return 0 - x; }
ISOBIT_FN u64 abs(u64 x) { return x; }
ISOBIT_FN u64 add(u64 a, u64 b) { return a + b; }
ISOBIT_FN u64 sub(u64 a, u64 b) { return a - b; }
ISOBIT_FN u64 mul(u64 a, u64 b) { return a * b; }
ISOBIT_FN u64 fma(u64 a, u64 b, u64 c) { return a * b + c; }

ISOBIT_FN i64 neg(i64 x) { return i64(neg(u64(x))); }
ISOBIT_FN i64 abs(i64 x) { return x < 0 ? neg(x) : x; }
ISOBIT_FN i64 add(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
ISOBIT_FN i64 sub(i64 a, i64 b) { return i64(u64(a) - u64(b)); }
ISOBIT_FN i64 mul(i64 a, i64 b) { return i64(u64(a) * u64(b)); }
ISOBIT_FN i64 fma(i64 a, i64 b, i64 c) { return add(mul(a, b), c); }

// Division truncates, and the remainder has the dividend's sign. A divisor of 0 makes both 0.
ISOBIT_FN u64 div(u64 a, u64 b) { return b == 0 ? 0 : a / b; }
ISOBIT_FN u64 rem(u64 a, u64 b) { return b == 0 ? 0 : a % b; }
ISOBIT_FN i64 div(i64 a, i64 b) { return b == 0 || b == -1 ? mul(a, b) : a / b; }
ISOBIT_FN i64 rem(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }

ISOBIT_FN u64 pow(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result *= base;
    base *= base;
  }
  return result;
}

// A negative exponent gives 0, except for the bases 1 and -1.
ISOBIT_FN i64 pow(i64 base, i64 exponent) {
  if (exponent >= 0) return i64(pow(u64(base), u64(exponent)));
  if (base != 1 && base != -1) return 0;
  return (exponent & 1) != 0 ? base : 1;
}

ISOBIT_FN u64 min(u64 a, u64 b) { return a < b ? a : b; }
ISOBIT_FN u64 max(u64 a, u64 b) { return a < b ? b : a; }
ISOBIT_FN bool equal(u64 a, u64 b) { return a == b; }
ISOBIT_FN bool less(u64 a, u64 b) { return a < b; }
ISOBIT_FN bool less_equal(u64 a, u64 b) { return a <= b; }
ISOBIT_FN u64 bit_and(u64 a, u64 b) { return a & b; }
ISOBIT_FN u64 bit_or(u64 a, u64 b) { return a | b; }
ISOBIT_FN u64 bit_xor(u64 a, u64 b) { return a ^ b; }

ISOBIT_FN i64 min(i64 a, i64 b) { return a < b ? a : b; }
ISOBIT_FN i64 max(i64 a, i64 b) { return a < b ? b : a; }
ISOBIT_FN bool equal(i64 a, i64 b) { return a == b; }
ISOBIT_FN bool less(i64 a, i64 b) { return a < b; }
ISOBIT_FN bool less_equal(i64 a, i64 b) { return a <= b; }
ISOBIT_FN i64 bit_and(i64 a, i64 b) { return a & b; }
ISOBIT_FN i64 bit_or(i64 a, i64 b) { return a | b; }
ISOBIT_FN i64 bit_xor(i64 a, i64 b) { return a ^ b; }

// A count outside 0..63 shifts everything out, which leaves -1 when a negative number is shifted right.
ISOBIT_FN u64 shift_left(u64 x, u64 count) { return count < 64 ? x << count : 0; }
ISOBIT_FN u64 shift_right(u64 x, u64 count) { return count < 64 ? x >> count : 0; }
ISOBIT_FN i64 shift_left(i64 x, i64 count) { return i64(shift_left(u64(x), u64(count))); }
ISOBIT_FN i64 shift_right(i64 x, i64 count) { return x >> min(u64(count), u64(63)); }

}  // namespace isobit::math
