// Linear quantisation, and exact products of quantised tensors. The precision setting changes none of it.
//
// canonical/quantised_patterns.cpp recognises the formulas of quantise and dequantise.
#pragma once

#include "ops/window.hpp"

namespace isobit::ops {

/// real = (integer - zero) * scale. Both broadcast to the tensor.
struct Quantisation {
  Value scale;
  OptionalValue zero{};
};

/// A parameter in a shape that broadcasts to x. It is one number, a vector along `axis`, or, if `block` is above 0,
/// a tensor with one element for each block of that many along `axis`.
Value spread_over(Value parameter, Value x, std::int64_t axis, std::int64_t block = 0);

/// Divides in the scale's type, rounds to even and saturates.
Value quantise(Value x, const Quantisation& quantisation, DType dtype);
Value dequantise(Value x, const Quantisation& quantisation, DType dtype);
/// The uint8 quantisation that covers 0 and the values of x along its axes from `first` on.
Quantisation fit_quantisation(Value x, int first = 0);
/// x, quantised so and dequantised again.
Value rounded_to_bytes(Value x, int first = 0);

/// An 8-bit tensor minus its zero point.
struct Centred {
  Value integers;
  OptionalValue zero{};
};
/// The int32 results of ops::matmul and ops::conv.
Value integer_matmul(const Centred& a, const Centred& b);
Value integer_conv(const Centred& x, const Centred& filter, Window window, std::int64_t groups);

}  // namespace isobit::ops
