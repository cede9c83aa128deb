// sin, cos and atan. sin and cos are accurate for every finite argument, and work in double for both types.
#pragma once

#include "math/angle.hpp"

namespace isobit::math {
namespace detail {

// sin(x + quarter_turns * pi/2) for x >= 0.
ISOBIT_FN double turned_sin(double x, u32 quarter_turns) {
  if (!(x < infinity<double>())) return not_a_number<double>();
  const Angle angle = reduce_angle(x);
  const u32 quadrant = angle.quadrant + quarter_turns;
  const double high = angle.rest.high;
  const double low = angle.rest.low;
  const double square = high * high;
  const double sine = high + fma(high * square, sin_series(square), low);
  const double cosine = 1 + fma(square, fma(square, cos_series(square), -0.5), -high * low);
  const double result = (quadrant & 1) != 0 ? cosine : sine;
  return (quadrant & 2) != 0 ? -result : result;
}

template <class T>
ISOBIT_FN T sin(T x) {
  return copy_sign(T(1), x) * T(turned_sin(abs(x), 0));
}

template <class T>
ISOBIT_FN T cos(T x) {
  return T(turned_sin(abs(x), 1));
}

// atan(a) = atan(t) + k pi/2, with t = a, (a - 1) / (a + 1) or -1 / a, whichever lies within 1/2 of zero.
template <class T>
ISOBIT_FN T atan(T x) {
  const T a = abs(x);
  const bool small = a < T(0.5);
  const bool large = a > 2;
  const T numerator = large ? -1 : a - 1;
  const T denominator = large ? a : a + 1;
  const T t = small ? a : numerator / denominator;
  const T k = small ? T(0) : (large ? T(1) : T(0.5));
  const T square = t * t;
  const T small_terms = fma(t * square, atan_series(square), k * Constants<T>::half_pi_low);
  return copy_sign(fma(k, Constants<T>::half_pi, t + small_terms), x);
}

}  // namespace detail

ISOBIT_FN float sin(float x) { return detail::sin(x); }
ISOBIT_FN double sin(double x) { return detail::sin(x); }
ISOBIT_FN float cos(float x) { return detail::cos(x); }
ISOBIT_FN double cos(double x) { return detail::cos(x); }
ISOBIT_FN float atan(float x) { return detail::atan(x); }
ISOBIT_FN double atan(double x) { return detail::atan(x); }

}  // namespace isobit::math
