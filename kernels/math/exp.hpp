// exp and expm1, and the pieces of exp that other functions build on. No branches.
#pragma once

#include "math/coefficients.hpp"
#include "math/format.hpp"
#include "math/wide.hpp"

namespace isobit::math {
namespace detail {

// exp(limit) overflows, and even limit * exp(-limit) rounds to zero.
template <class T>
constexpr T exp_limit = sizeof(T) == 4 ? 120 : 760;

// exp(x) = exp(rest.high + rest.low) * 2^exponent, where |rest| is about ln(2) / 2 at most.
template <class T>
struct ExpReduction {
  Wide<T> rest;
  i32 exponent;
};

// For |x| <= exp_limit. A NaN gives a NaN rest beside a meaningless exponent.
template <class T>
ISOBIT_FN ExpReduction<T> reduce_exp(T x) {
  constexpr T shifter = Format<T>::integer_shifter;
  const T shifted = fma(x, Constants<T>::log2_e, shifter);
  const T count = shifted - shifter;
  return {{fma(count, -Constants<T>::ln2, x), count * -Constants<T>::ln2_low},
          i32(to_bits(shifted) - to_bits(shifter))};
}

template <class T>
ISOBIT_FN T reduced_expm1(T rest) {
  return fma(rest * rest, exp_series(rest), rest);
}

// exp(x) before it can overflow or underflow, for |x| <= exp_limit.
template <class T>
ISOBIT_FN Scaled<T> scaled_exp(T x) {
  const ExpReduction<T> reduced = reduce_exp(x);
  return {1 + reduced_expm1(reduced.rest.high + reduced.rest.low), reduced.exponent};
}

template <class T>
ISOBIT_FN Scaled<T> scaled_exp(Wide<T> x) {
  const ExpReduction<T> reduced = reduce_exp(x.high);
  return {1 + reduced_expm1(reduced.rest.high + (reduced.rest.low + x.low)), reduced.exponent};
}

template <class T>
ISOBIT_FN T exp(T x) {
  const Scaled<T> result = scaled_exp(clamp_magnitude(x, exp_limit<T>));
  return times_power_of_two(result.fraction, result.exponent);
}

template <class T>
ISOBIT_FN T expm1(T x) {
  constexpr T saturated = -40;  // The result rounds to -1 from here down.
  const ExpReduction<T> reduced = reduce_exp(at_most(at_least(x, saturated), exp_limit<T>));
  const T rest = reduced_expm1(reduced.rest.high + reduced.rest.low);
  // 2^n (1 + rest) - 1 = 2^n (rest + (1 - 2^-n)). Long before 2^-n would underflow, it has stopped mattering.
  const i32 capped = reduced.exponent < 100 ? reduced.exponent : 100;
  const T fraction = rest + (1 - power_of_two<T>(i32(0 - u32(capped))));
  return copy_sign(times_power_of_two(fraction, reduced.exponent), x);
}

}  // namespace detail

ISOBIT_FN float exp(float x) { return detail::exp(x); }
ISOBIT_FN double exp(double x) { return detail::exp(x); }
ISOBIT_FN float expm1(float x) { return detail::expm1(x); }
ISOBIT_FN double expm1(double x) { return detail::expm1(x); }

}  // namespace isobit::math
