// pow, with C's special cases. A result that the type can hold exactly, such as 10^3, is exact.
#pragma once

#include "math/exp.hpp"
#include "math/log.hpp"
#include "math/wide.hpp"

namespace isobit::math {
namespace detail {

// log(x) to about 64 bits, for a positive finite x: pow magnifies its error up to 745 times.
ISOBIT_FN Wide<double> wide_log(double x) {
  using C = Constants<double>;
  const Scaled<double> reduced = reduce_log(x);
  const double f = reduced.fraction - 1;
  const Wide<double> divisor = exact_sum(2.0, f);
  const double quotient = f / divisor.high;
  const Wide<double> s = {quotient, fma(-quotient, divisor.low, fma(-quotient, divisor.high, f)) / divisor.high};

  const Wide<double> square = wide_product(s, s);
  const Wide<double> series =
      wide_sum<double>({C::two_thirds, C::two_thirds_low}, wide_product(square, wide_log_series(square.high)));
  const Wide<double> of_fraction = wide_product(s, wide_sum<double>({2, 0}, wide_product(square, series)));
  return wide_sum(wide_product<double>({C::ln2, C::ln2_low}, double(reduced.exponent)), of_fraction);
}

// x^y for a positive finite x other than 1, and a y that is not NaN.
ISOBIT_FN float positive_pow(float x, float y) { return float(exp(double(y) * log(double(x)))); }

ISOBIT_FN double positive_pow(double x, double y) {
  const Wide<double> power = wide_product(wide_log(x), y);
  if (abs(power.high) > exp_limit<double>) return power.high > 0 ? infinity<double>() : 0;

  // Unlike exp, this rounds only once at full size, which is what keeps exact results exact.
  const ExpReduction<double> reduced = reduce_exp(power.high);
  const Wide<double> rest = exact_sum(reduced.rest.high, reduced.rest.low + power.low);
  const Wide<double> linear = exact_sum(1.0, rest.high);
  const double higher = fma(rest.high * rest.high, exp_series(rest.high), fma(rest.low, linear.high, linear.low));
  return times_power_of_two(linear.high + higher, reduced.exponent);
}

template <class T>
ISOBIT_FN T pow(T x, T y) {
  if (y == 0 || x == 1) return 1;
  if (is_nan(x) || is_nan(y)) return not_a_number<T>();

  const T base = abs(x);
  const bool integer_power = trunc(y) == y;
  T magnitude = 1;
  if (base == 0 || base == infinity<T>()) {
    magnitude = (base == 0) == (y < 0) ? infinity<T>() : 0;
  } else if (x < 0 && !integer_power) {
    return not_a_number<T>();
  } else if (base != 1) {
    magnitude = positive_pow(base, y);
  }
  const bool odd_power = integer_power && trunc(y / 2) != y / 2;
  return odd_power ? copy_sign(magnitude, x) : magnitude;
}

}  // namespace detail

ISOBIT_FN float pow(float x, float y) { return detail::pow(x, y); }
ISOBIT_FN double pow(double x, double y) { return detail::pow(x, y); }

}  // namespace isobit::math
