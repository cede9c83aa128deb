// Operators that move elements without looking at them.
#pragma once

#include <optional>

#include "ops/value.hpp"

namespace isobit::ops {

/// One size may be -1, and then takes what the others leave.
Value reshape(Value x, Shape shape);
/// Replaces the axes in [first, last) by axes of these sizes, as `reshape` does.
Value reshape_axes(Value x, int first, int last, Shape sizes);
/// Adds leading axes, or trailing ones, of size 1.
Value with_rank(Value x, int rank);
Value with_trailing_axes(Value x, int count);
Value squeeze(Value x, const Ints& axes);
/// The axes are those of the result.
Value unsqueeze(Value x, const Ints& axes);

Value permute(Value x, Ints order);
Value move_axis(Value x, std::int64_t from, std::int64_t to);
/// Swaps the last two axes.
Value transpose(Value x);

Value broadcast(Value x, const Shape& shape);
/// Broadcasts both ways: a size of 1 in `shape` leaves that axis as it is.
Value expand(Value x, const Shape& shape);
Value tile(Value x, const Shape& repeats);
/// Repeats each element along an axis: a, a, b, b.
Value repeat_each(Value x, std::int64_t axis, const Expr& times);

/// `count` elements that all lie inside x.
Value narrow(Value x, std::int64_t axis, const Expr& start, const Expr& count, std::int64_t step = 1);
/// Python's x[start:end:step]: negative positions count from the end, and both are clamped.
Value slice(Value x, std::int64_t axis, const Expr& start, const Expr& end, std::int64_t step = 1);
/// x at one position of an axis, which it loses.
Value pick(Value x, std::int64_t axis, const Expr& position);
Value flip(Value x, std::int64_t axis);
Values split(Value x, std::int64_t axis, const Shape& sizes);
/// Into equal parts, of which the last may be smaller.
Values split_evenly(Value x, std::int64_t axis, std::int64_t parts);
Value concat(const Values& parts, std::int64_t axis);
Value stack(const Values& parts, std::int64_t axis);

enum class Border : std::uint8_t { edge, reflect, wrap };
/// One amount per axis. A negative amount crops.
Value pad(Value x, const Shape& before, const Shape& after, const Operand& fill);
Value pad_axis(Value x, std::int64_t axis, const Expr& before, const Expr& after, const Operand& fill);
Value pad_with_border(Value x, const Shape& before, const Shape& after, Border border);
/// Crops, or pads with zeros, evenly on both sides. The odd element goes to the end.
Value centre_to(Value x, std::int64_t axis, const Expr& size);

/// Where a block's position stands in the channel index: before the channel, or after it as in PyTorch.
enum class BlockOrder : std::uint8_t { block_first, channel_first };
Value depth_to_space(Value x, std::int64_t block, BlockOrder order);
Value space_to_depth(Value x, std::int64_t block, BlockOrder order);

/// Keeps the upper or lower triangle of the last two axes, from the given diagonal on, and zeroes the rest.
Value triangle(Value x, bool upper, const Operand& diagonal);
Value eye(Builder& builder, const Expr& rows, const Expr& columns, std::int64_t diagonal, DType dtype);
/// start + i * step for i below `count`, from two scalars.
Value progression(Value start, Value step, const Expr& count);

}  // namespace isobit::ops
