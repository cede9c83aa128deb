#pragma once

#include "ops/window.hpp"

namespace isobit::ops {

/// As conv(), for a float32 filter whose sizes are open: a matmul that stores every window. Its terms have the order of
/// a convolution's by FMA, and so the same bits. Tensor cores take another order, so it must stay in float32.
Value open_conv(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups);

}  // namespace isobit::ops
