// The layouts of float and double, so that a function is written once for both.
#pragma once

#include "math/ieee.hpp"

namespace isobit::math::detail {

template <class T>
struct Format;

template <>
struct Format<float> {
  using Bits = u32;
  static constexpr int fraction_bits = 23;
  static constexpr int bias = 127;
  static constexpr float smallest_normal = 0x1p-126f;
  // Adding this rounds a small number to an integer, which the sum then holds in its lowest bits.
  static constexpr float integer_shifter = 0x1.8p23f;
};

template <>
struct Format<double> {
  using Bits = u64;
  static constexpr int fraction_bits = 52;
  static constexpr int bias = 1023;
  static constexpr double smallest_normal = 0x1p-1022;
  static constexpr double integer_shifter = 0x1.8p52;
};

ISOBIT_FN float from_bits(u32 bits) { return float_from_bits(bits); }
ISOBIT_FN double from_bits(u64 bits) { return double_from_bits(bits); }

// 2^exponent, for the exponent of a normal number. Any other gives a meaningless value, but no undefined behaviour.
template <class T>
ISOBIT_FN T power_of_two(i32 exponent) {
  using Bits = typename Format<T>::Bits;
  return from_bits((Bits(exponent) + Format<T>::bias) << Format<T>::fraction_bits);
}

template <class T>
ISOBIT_FN T infinity() {
  return T(float_from_bits(0x7f800000));
}

template <class T>
ISOBIT_FN T not_a_number() {
  return T(float_from_bits(0x7fc00000));
}

// The number fraction * 2^exponent, which may lie outside T's range.
template <class T>
struct Scaled {
  T fraction;
  i32 exponent;
};

// Takes two steps, so that a subnormal result is rounded once and the exponent may be twice as large as T's.
template <class T>
ISOBIT_FN T times_power_of_two(T x, i32 exponent) {
  const i32 half = exponent >> 1;
  return x * power_of_two<T>(half) * power_of_two<T>(exponent - half);
}

}  // namespace isobit::math::detail
