// Reading and writing at positions that are tensors. Indices may have any integer type, and a negative one counts
// from the end. Reading clamps an index that is still out of range; writing drops it.
#pragma once

#include <functional>

#include "ops/value.hpp"

namespace isobit::ops {

/// For the indices that a model gives: if the builder checks them, a run fails on one that is out of range for an axis
/// of `size` elements. Unless they may count `from_end`, a negative one is.
void check_indices(Value indices, const Expr& size, bool from_end = true);
/// The same for the operands of take_at and put_at.
void check_coordinates(Value data, Value coordinates, std::int64_t batch_axes = 0);

/// Builder::gather and Builder::scatter.
Value gather(Value data, const Values& indices);
Value scatter(Value data, const Values& indices, Value updates, Fn combine = Fn::cast);

/// NumPy's take: the axes of `indices` replace `axis`.
Value take(Value data, Value indices, std::int64_t axis);
/// NumPy's take_along_axis and put_along_axis, without broadcasting: `indices` may be smaller than `data`.
Value take_along(Value data, Value indices, std::int64_t axis);
Value put_along(Value data, Value indices, Value updates, std::int64_t axis, Fn combine = Fn::cast);
/// The last axis of `coordinates` holds positions along the axes of `data` that follow the `batch_axes` shared ones.
Value take_at(Value data, Value coordinates, std::int64_t batch_axes = 0);
Value put_at(Value data, Value coordinates, Value updates, Fn combine = Fn::cast);

/// One of the two functions above, with all but the data, the updates and the combination fixed.
using Put = std::function<Value(Value data, Value updates, Fn combine)>;
/// The mean of each element of `data` and the updates that `put` sends to it. A mean of integers is rounded down.
Value put_mean(Value data, Value updates, const Put& put);

/// True where the position along a new axis of size `depth` is the index. An index out of range matches nothing.
Value one_hot(Value indices, const Expr& depth, std::int64_t axis);
/// Reverses the first lengths[b] elements of each sample b along `time_axis`.
Value reverse_prefixes(Value x, Value lengths, std::int64_t batch_axis, std::int64_t time_axis);
/// `cache`, with `update` written along `axis` from position starts[b] of each sample b on.
Value write_cache(Value cache, Value update, const OptionalValue& starts, std::int64_t axis, bool circular);

}  // namespace isobit::ops
