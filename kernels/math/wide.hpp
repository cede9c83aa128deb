// Numbers of twice the precision, for the few steps whose rounding error a later step would magnify.
#pragma once

#include "math/ieee.hpp"

namespace isobit::math::detail {

// The unevaluated sum high + low, where low is far smaller than high.
template <class T>
struct Wide {
  T high;
  T low;
};

template <class T>
ISOBIT_FN Wide<T> exact_sum(T a, T b) {
  const T sum = a + b;
  const T from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

// Exact unless the product overflows or its low part underflows.
template <class T>
ISOBIT_FN Wide<T> exact_product(T a, T b) {
  const T product = a * b;
  return {product, fma(a, b, -product)};
}

// For operands that do not nearly cancel.
template <class T>
ISOBIT_FN Wide<T> wide_sum(Wide<T> a, Wide<T> b) {
  const Wide<T> sum = exact_sum(a.high, b.high);
  return {sum.high, sum.low + (a.low + b.low)};
}

template <class T>
ISOBIT_FN Wide<T> wide_product(Wide<T> a, T b) {
  const Wide<T> product = exact_product(a.high, b);
  return {product.high, fma(a.low, b, product.low)};
}

template <class T>
ISOBIT_FN Wide<T> wide_product(Wide<T> a, Wide<T> b) {
  const Wide<T> product = wide_product(a, b.high);
  return {product.high, fma(a.high, b.low, product.low)};
}

}  // namespace isobit::math::detail
