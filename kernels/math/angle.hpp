// Reduces any finite angle modulo pi/2, keeping full precision however close it lies to a multiple.
#pragma once

#include "math/coefficients.hpp"
#include "math/format.hpp"
#include "math/wide.hpp"

namespace isobit::math::detail {

// The angle quadrant * pi/2 + rest, where |rest| is about pi/4 at most. Only the quadrant's lowest two bits count.
struct Angle {
  u32 quadrant;
  Wide<double> rest;
};

// Cody and Waite's method: subtracts the multiple of pi/2 in three parts.
ISOBIT_FN Angle reduce_small_angle(double x) {
  using C = Constants<double>;
  constexpr double shifter = Format<double>::integer_shifter;
  const double shifted = fma(x, C::two_over_pi, shifter);
  const double count = shifted - shifter;
  const Wide<double> lower_parts = wide_product<double>({C::half_pi_low, C::half_pi_lowest}, -count);
  const Wide<double> rest = exact_sum(fma(-count, C::half_pi, x), lower_parts.high);
  return {u32(to_bits(shifted)), {rest.high, rest.low + lower_parts.low}};
}

ISOBIT_FN u64 high_product(u64 a, u64 b) {
#if ISOBIT_GPU_ARCH
  return __umul64hi(a, b);
#else
  return u64((__uint128_t(a) * b) >> 64);
#endif
}

// The 64 bits of 2/pi from the one of weight 2^-first on, for first >= -63.
ISOBIT_FN u64 two_over_pi_bits(i32 first) {
  const i32 word = (first + 63) / 64;
  const i32 offset = (first + 63) % 64;
  return (two_over_pi_words[word] << offset) | (two_over_pi_words[word + 1] >> 1 >> (63 - offset));
}

// Payne and Hanek's method: multiplies by only those 192 bits of 2/pi that decide the product modulo 4.
ISOBIT_FN Angle reduce_large_angle(double x) {
  constexpr u64 leading_one = u64(1) << 52;
  const u64 significand = (to_bits(x) & (leading_one - 1)) | leading_one;
  const i32 exponent = i32(to_bits(x) >> 52) - 1075;
  const u64 first = two_over_pi_bits(exponent - 1);
  const u64 second = two_over_pi_bits(exponent + 63);
  const u64 third = two_over_pi_bits(exponent + 127);

  // upper and lower hold the product with 2 bits before the point and 126 after it.
  const u64 partial = significand * second;
  const u64 lower = partial + high_product(significand, third);
  const u64 upper = significand * first + high_product(significand, second) + u64(lower < partial);

  // Read as signed, the fraction is the distance to the nearest quadrant. It converts exactly in three pieces.
  const double top = double(i64(upper << 2) >> 11) * 0x1p-53;
  const double middle = double(((upper & 0x1ff) << 44) | (lower >> 20)) * 0x1p-106;
  const double bottom = double(lower & 0xfffff) * 0x1p-126;
  const Wide<double> leading = exact_sum(top, middle);
  const Wide<double> fraction = exact_sum(leading.high, leading.low + bottom);
  const u32 quadrant = u32((upper + (u64(1) << 61)) >> 62);
  return {quadrant, wide_product<double>(fraction, {Constants<double>::half_pi, Constants<double>::half_pi_low})};
}

// For a finite x >= 0.
ISOBIT_FN Angle reduce_angle(double x) { return x < 0x1p30 ? reduce_small_angle(x) : reduce_large_angle(x); }

}  // namespace isobit::math::detail
