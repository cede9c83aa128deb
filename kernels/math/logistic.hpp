// The activations that are a quotient of exponentials. No branches. silu and gelu_tanh give -0 at -infinity.
#pragma once

#include "math/exp.hpp"

namespace isobit::math {
namespace detail {

template <class T>
ISOBIT_FN T tanh(T x) {
  const T magnitude = at_most(abs(x), T(20));  // The result rounds to 1 from here up.
  const T square = magnitude * magnitude;
  const T near_zero = fma(magnitude * square, tanh_series(square), magnitude);
  const Scaled<T> growth = scaled_exp(2 * magnitude);
  const T near_one = 1 - 2 / fma(growth.fraction, power_of_two<T>(growth.exponent), T(1));
  return copy_sign(magnitude < T(0.625) ? near_zero : near_one, x);
}

// factor * sigmoid(z), given decay = exp(-|z|). Scales last, since the product can be normal where sigmoid(z) is not.
template <class T>
ISOBIT_FN T times_sigmoid(T factor, bool z_is_negative, Scaled<T> decay) {
  const T numerator = z_is_negative ? factor * decay.fraction : factor;
  const T denominator = 1 + times_power_of_two(decay.fraction, decay.exponent);
  return times_power_of_two(numerator / denominator, z_is_negative ? decay.exponent : 0);
}

template <class T>
ISOBIT_FN T sigmoid(T x) {
  const T decay = exp(-abs(x));
  return (x < 0 ? decay : 1) / (1 + decay);
}

template <class T>
ISOBIT_FN T silu(T x) {
  return times_sigmoid(at_least(x, -exp_limit<T>), x < 0, scaled_exp(at_least(-abs(x), -exp_limit<T>)));
}

// x/2 (1 + tanh(u)) = x sigmoid(2 u). The argument is wide because exp turns its absolute error into a relative one.
template <class T>
ISOBIT_FN T gelu_tanh(T x) {
  using C = Constants<T>;
  constexpr T limit = sizeof(T) == 4 ? 11.25 : 21.625;  // Here 2 u is just inside exp_limit.
  const T magnitude = at_most(abs(x), limit);
  const Wide<T> cubic = wide_product<T>(exact_product(magnitude, magnitude), {C::gelu_cubic, C::gelu_cubic_low});
  const Wide<T> slope = wide_sum<T>({C::gelu_linear, C::gelu_linear_low}, cubic);
  return times_sigmoid(at_least(x, -limit), x < 0, scaled_exp(wide_product(slope, -magnitude)));
}

}  // namespace detail

ISOBIT_FN float tanh(float x) { return detail::tanh(x); }
ISOBIT_FN double tanh(double x) { return detail::tanh(x); }
ISOBIT_FN float sigmoid(float x) { return detail::sigmoid(x); }
ISOBIT_FN double sigmoid(double x) { return detail::sigmoid(x); }
ISOBIT_FN float silu(float x) { return detail::silu(x); }
ISOBIT_FN double silu(double x) { return detail::silu(x); }
ISOBIT_FN float gelu_tanh(float x) { return detail::gelu_tanh(x); }
ISOBIT_FN double gelu_tanh(double x) { return detail::gelu_tanh(x); }

}  // namespace isobit::math
