// erf and gelu, from the tail of the normal distribution Phi. No branches. gelu gives -0 at -infinity.
#pragma once

#include "math/exp.hpp"

namespace isobit::math {
namespace detail {

template <class T>
ISOBIT_FN T erf(T x) {
  const T magnitude = at_most(abs(x), T(6));  // The result rounds to 1 from here up.
  const Wide<T> square = exact_product(magnitude, magnitude);
  const T near_zero = fma(magnitude, erf_series(square.high), magnitude);
  // erf(a) = 1 - 2 Phi(-sqrt(2) a)
  const Scaled<T> gaussian = scaled_exp(Wide<T>{-square.high, -square.low});
  const T tail = gaussian.fraction * normal_tail_ratio(Constants<T>::sqrt2 * magnitude);
  const T near_one = fma(tail, -2 * power_of_two<T>(gaussian.exponent), T(1));
  return copy_sign(magnitude < 1 ? near_zero : near_one, x);
}

// x Phi(x) = max(x, 0) - |x| Phi(-|x|), in which nothing cancels for negative x.
template <class T>
ISOBIT_FN T gelu(T x) {
  constexpr T limit = sizeof(T) == 4 ? 15 : 38.875;  // The second term rounds to zero from here up.
  const T magnitude = at_most(abs(x), limit);
  const Scaled<T> gaussian = scaled_exp(exact_product(magnitude, T(-0.5) * magnitude));
  const T tail = magnitude * normal_tail_ratio(magnitude) * gaussian.fraction;
  return at_least(x, T(-0.0)) - times_power_of_two(tail, gaussian.exponent);
}

}  // namespace detail

ISOBIT_FN float erf(float x) { return detail::erf(x); }
ISOBIT_FN double erf(double x) { return detail::erf(x); }
ISOBIT_FN float gelu(float x) { return detail::gelu(x); }
ISOBIT_FN double gelu(double x) { return detail::gelu(x); }

}  // namespace isobit::math
