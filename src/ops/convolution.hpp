// Convolutions of x[batch, channels, space…], of any numeric type. A window's size is taken from the filter.
#pragma once

#include "ops/window.hpp"

namespace isobit::ops {

/// filter[out, channels / groups, taps…]
Value conv(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups);

/// What a transposed convolution's window leaves open. Either list may be empty.
struct TransposedSize {
  Ints extra{};  // positions added at the end of each axis
  Ints space{};  // the output's spatial sizes, from which the padding then follows
};
/// filter[channels, out / groups, taps…]
Value conv_transpose(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups,
                     const TransposedSize& size = {});

/// Adds up the windows columns[batch, channels * taps, positions] into an image of the spatial sizes `space`.
Value fold_columns(Value columns, const Shape& space, const Window& window);

struct CausalConv {
  Value output, state;
};
/// A depthwise convolution of x[batch, channels, length] that reads `state` (by default zeros) before the start.
CausalConv causal_conv(Value x, Value filter, const OptionalValue& bias, const OptionalValue& state,
                       std::int64_t dilation);

/// The fixed spatial sizes of a filter.
Ints taps_of(Value filter);
/// x plus a vector along its axis 1.
Value add_channel_bias(Value x, const OptionalValue& bias);

}  // namespace isobit::ops
