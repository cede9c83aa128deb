#pragma once

#include "math/ieee.hpp"

namespace isobit::math::detail {

// Horner's rule with FMA. The coefficients ascend from the constant term.
template <class T, class... Higher>
ISOBIT_FN T polynomial([[maybe_unused]] T x, T constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return constant;
  else
    return fma(polynomial(x, higher...), x, constant);
}

}  // namespace isobit::math::detail
