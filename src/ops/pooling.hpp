// Pooling over the spatial axes of x[batch, channels, space…].
#pragma once

#include "ops/window.hpp"

namespace isobit::ops {

Value max_pool(Value x, const Window& window);
/// Where in the flattened x each window has its first maximum. `column_major` reverses the order of the spatial axes.
Value max_pool_positions(Value x, const Window& window, bool column_major);
Value average_pool(Value x, const Window& window, bool count_padding);
Value norm_pool(Value x, const Window& window, std::int64_t p);
/// Zeros of `shape`, with x at the flat `positions`.
Value unpool(Value x, Value positions, const Shape& shape);

}  // namespace isobit::ops
