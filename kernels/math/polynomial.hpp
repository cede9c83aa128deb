// Polynomials, evaluated in one fixed order.
#pragma once

#include "math/wide.hpp"

namespace isobit::math::detail {

// Horner's rule with FMA. The coefficients ascend from the constant term.
template <class T, class... Higher>
ISOBIT_FN T polynomial([[maybe_unused]] T x, T constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return constant;
  else
    return fma(polynomial(x, higher...), x, constant);
}

template <class T, class... Higher>
ISOBIT_FN Wide<T> wide_polynomial([[maybe_unused]] T x, T constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return {constant, 0};
  else
    return wide_sum<T>(wide_product(wide_polynomial(x, higher...), x), {constant, 0});
}

// Carries each step's rounding error along, so that the result is rounded about once.
template <class T, class... Coefficients>
ISOBIT_FN T compensated_polynomial(T x, Coefficients... coefficients) {
  const Wide<T> result = wide_polynomial(x, coefficients...);
  return result.high + result.low;
}

}  // namespace isobit::math::detail
