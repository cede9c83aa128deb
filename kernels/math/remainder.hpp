// C's fmod: the exact remainder of a truncating division, with the dividend's sign.
#pragma once

#include "math/format.hpp"

namespace isobit::math {
namespace detail {

// Writes a finite |x| as significand * 2^(exponent - 52).
struct Unpacked {
  u64 significand;
  i32 exponent;
};

ISOBIT_FN Unpacked unpack(double x) {
  constexpr u64 leading_one = u64(1) << 52;
  const u64 bits = to_bits(abs(x));
  if (bits < leading_one) return {bits, -1022};
  return {(bits & (leading_one - 1)) | leading_one, i32(bits >> 52) - 1023};
}

}  // namespace detail

ISOBIT_FN double rem(double a, double b) {
  if (!(abs(a) < detail::infinity<double>() && abs(b) > 0)) return detail::not_a_number<double>();
  if (abs(a) < abs(b)) return a;

  // Long division, by as many bits at a time as a u64 has to spare.
  constexpr i32 spare_bits = 11;
  const detail::Unpacked dividend = detail::unpack(a);
  const detail::Unpacked divisor = detail::unpack(b);
  u64 remainder = dividend.significand;
  i32 pending = dividend.exponent - divisor.exponent;
  do {
    const i32 step = pending < spare_bits ? pending : spare_bits;
    remainder = (remainder << step) % divisor.significand;
    pending -= step;
  } while (pending > 0);
  return detail::copy_sign(double(remainder) * 0x1p-52 * detail::power_of_two<double>(divisor.exponent), a);
}

ISOBIT_FN float rem(float a, float b) { return float(rem(double(a), double(b))); }

}  // namespace isobit::math
