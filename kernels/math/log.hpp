// log and log1p. No branches.
#pragma once

#include "math/coefficients.hpp"
#include "math/format.hpp"

namespace isobit::math {
namespace detail {

// Splits a positive finite x so that the fraction lies between sqrt(1/2) and sqrt(2).
template <class T>
ISOBIT_FN Scaled<T> reduce_log(T x) {
  using Bits = typename Format<T>::Bits;
  constexpr int fraction_bits = Format<T>::fraction_bits;
  const bool subnormal = x < Format<T>::smallest_normal;
  const Bits lowest = to_bits(Constants<T>::sqrt2 / 2);
  const Bits shifted = to_bits(subnormal ? x * T(0x1p64) : x) + (to_bits(T(1)) - lowest);
  const T fraction = from_bits((shifted & ((Bits(1) << fraction_bits) - 1)) + lowest);
  return {fraction, i32(shifted >> fraction_bits) - Format<T>::bias - (subnormal ? 64 : 0)};
}

// log(x) + correction, for a correction below one rounding error of 1.
template <class T>
ISOBIT_FN T corrected_log(T x, T correction) {
  const Scaled<T> reduced = reduce_log(x);
  const T count = T(reduced.exponent);
  // log(1 + f) = 2 atanh(s). Writing 2 s as f - s f keeps the rounding of s out of the leading term.
  const T f = reduced.fraction - 1;
  const T s = f / (2 + f);
  const T square = s * s;
  const T small_terms = fma(s, fma(square, log_series(square), -f), fma(count, Constants<T>::ln2_low, correction));
  const T regular = fma(count, Constants<T>::ln2, f + small_terms);

  const T not_positive = x == 0 ? -infinity<T>() : not_a_number<T>();
  const T positive = x < infinity<T>() ? regular : x;
  return x > 0 ? positive : not_positive;
}

template <class T>
ISOBIT_FN T log(T x) {
  return corrected_log(x, T(0));
}

template <class T>
ISOBIT_FN T log1p(T x) {
  const T sum = 1 + x;
  const T result = corrected_log(sum, (x - (sum - 1)) / sum);
  return sum == 1 ? x : result;
}

}  // namespace detail

ISOBIT_FN float log(float x) { return detail::log(x); }
ISOBIT_FN double log(double x) { return detail::log(x); }
ISOBIT_FN float log1p(float x) { return detail::log1p(x); }
ISOBIT_FN double log1p(double x) { return detail::log1p(x); }

}  // namespace isobit::math
