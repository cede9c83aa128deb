#include "ops/layout.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ops/elementwise.hpp"
#include "ops/indexing.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

Shape with_missing_size(Shape shape, const Expr& elements) {
  const auto missing = std::ranges::find(shape, Expr(-1));
  if (missing != shape.end()) {
    *missing = 1;
    *missing = floordiv(elements, product(shape));
  }
  return shape;
}

std::vector<bool> marked_axes(const Ints& axes, int rank) {
  std::vector<bool> marked(rank);
  for (const std::int64_t axis : axes) {
    if (marked[axis_among(axis, rank)]) reject("axis {} is given twice", axis);
    marked[axis_among(axis, rank)] = true;
  }
  return marked;
}

/// A position that may count from the end, as one that counts from the front. It may still lie outside.
Expr from_front(const Expr& position, const Expr& size) {
  if (position.bounds().low >= kLargestSize) return size;
  if (position.bounds().high <= -kLargestSize) return -1;
  return position + size * is_positive(-position);
}

Value inside_border(Value position, const Expr& size, Border border) {
  if (border == Border::edge) return clamp(position, 0, size - 1);
  if (border == Border::wrap) return floor_mod(position, size);
  const Value folded = abs(position) % (2 * size - 2);
  return minimum(folded, (2 * size - 2) - folded);
}

}  // namespace

Value reshape(Value x, Shape shape) {
  return x.sibling(x.builder().reshape(x.id(), with_missing_size(std::move(shape), product(x.shape()))));
}

Value reshape_axes(Value x, int first, int last, Shape sizes) {
  sizes = with_missing_size(std::move(sizes), product(x.sizes(first, last)));
  return reshape(x, joined(joined(x.sizes(0, first), sizes), x.sizes(last, x.rank())));
}

Value with_rank(Value x, int rank) {
  x.expect_rank(0, rank);
  return reshape(x, joined(Shape(rank - x.rank(), 1), x.shape()));
}

Value with_trailing_axes(Value x, int count) {
  if (count < 0) reject("an operand has too few axes");
  return reshape(x, joined(x.shape(), Shape(count, 1)));
}

Value squeeze(Value x, const Ints& axes) {
  const std::vector<bool> dropped = marked_axes(axes, x.rank());
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!dropped[axis]) {
      shape.push_back(x.size(axis));
    } else if (x.size(axis) != 1) {
      x.builder().require_equal(x.size(axis), 1, format("axis {} is squeezed, but its size is not 1", axis));
    }
  }
  return reshape(x, shape);
}

Value unsqueeze(Value x, const Ints& axes) {
  Shape shape;
  int next = 0;
  for (const bool added : marked_axes(axes, x.rank() + static_cast<int>(axes.size())))
    shape.push_back(added ? 1 : x.size(next++));
  return reshape(x, shape);
}

Value permute(Value x, Ints order) {
  for (std::int64_t& axis : order) axis = x.axis(axis);
  return x.sibling(x.builder().permute(x.id(), std::move(order)));
}

Value move_axis(Value x, std::int64_t from, std::int64_t to) {
  return permute(x, ir::moved_axis(x.rank(), x.axis(from), x.axis(to)));
}
Value transpose(Value x) { return move_axis(x, -2, -1); }

Value broadcast(Value x, const Shape& shape) { return x.sibling(x.builder().broadcast(x.id(), shape)); }
Value expand(Value x, const Shape& shape) { return broadcast(x, Builder::common_shape(x.shape(), shape)); }

Value tile(Value x, const Shape& repeats) {
  x.expect_rank(static_cast<int>(repeats.size()), static_cast<int>(repeats.size()));
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    const Value apart = unsqueeze(x, {axis});
    Shape shape = apart.shape();
    shape[axis] = repeats[axis];
    x = reshape_axes(broadcast(apart, shape), axis, axis + 2, {-1});
  }
  return x;
}

Value repeat_each(Value x, std::int64_t axis, const Expr& times) {
  const int at = x.axis(axis);
  const Value apart = unsqueeze(x, {at + 1});
  Shape shape = apart.shape();
  shape[at + 1] = times;
  return reshape_axes(broadcast(apart, shape), at, at + 2, {-1});
}

Value narrow(Value x, std::int64_t axis, const Expr& start, const Expr& count, std::int64_t step) {
  return x.sibling(x.builder().slice_axis(x.id(), x.axis(axis), start, count, step));
}

Value slice(Value x, std::int64_t axis, const Expr& start, const Expr& end, std::int64_t step) {
  if (step == 0) reject("a slice has a step of 0");
  step = std::clamp(step, -kLargestSize, kLargestSize);
  const Expr& size = x.size(axis);
  const Expr from = max(from_front(start, size), 0);
  const Expr to = from_front(end, size);
  const Expr first = step > 0 ? from : min(from, size - 1);
  Expr span = step > 0 ? min(to, size) - first : first - max(to, -1);
  // The same size, in a form that is seen to broadcast against the whole axis.
  if (step > 0 && to == size && start.bounds().high < 0 && start.bounds().low > -kLargestSize) span = min(size, -start);
  const Expr count = ceildiv(max(span, 0), std::abs(step));
  return narrow(x, axis, count == 0 ? 0 : first, count, count == 0 || count == 1 ? 1 : step);
}

Value pick(Value x, std::int64_t axis, const Expr& position) { return squeeze(narrow(x, axis, position, 1), {axis}); }
Value flip(Value x, std::int64_t axis) { return narrow(x, axis, x.size(axis) - 1, x.size(axis), -1); }

Values split(Value x, std::int64_t axis, const Shape& sizes) {
  Values parts;
  Expr start;
  for (const Expr& size : sizes) {
    parts.push_back(narrow(x, axis, start, size));
    start = start + size;
  }
  x.builder().require_equal(start, x.size(axis), "the parts of a split do not add up to the whole");
  return parts;
}

Values split_evenly(Value x, std::int64_t axis, std::int64_t parts) {
  const Expr each = ceildiv(x.size(axis), positive(parts, "the number of parts"));
  Shape sizes(parts, each);
  sizes.back() = x.size(axis) - each * (parts - 1);
  return split(x, axis, sizes);
}

Value concat(const Values& parts, std::int64_t axis) {
  if (parts.empty()) reject("there is nothing to concatenate");
  std::vector<ir::Id> ids;
  for (const Value part : parts) {
    // PyTorch lets an empty vector stand beside tensors of any shape, and exports it.
    if (part.shape() != Shape{0}) ids.push_back(part.id());
  }
  if (ids.empty()) return parts[0];
  const Value first = parts[0].sibling(ids[0]);
  return first.sibling(first.builder().concat(ids, first.axis(axis)));
}

Value stack(const Values& parts, std::int64_t axis) {
  Values slices;
  for (const Value part : parts) slices.push_back(unsqueeze(part, {axis}));
  return concat(slices, axis);
}

Value pad(Value x, const Shape& before, const Shape& after, const Operand& fill) {
  return x.sibling(x.builder().pad(x.id(), before, after, reshape(fill.as(x.builder(), x.dtype()), {}).id()));
}

Value pad_axis(Value x, std::int64_t axis, const Expr& before, const Expr& after, const Operand& fill) {
  Shape front(x.rank());
  Shape back(x.rank());
  front[x.axis(axis)] = before;
  back[x.axis(axis)] = after;
  return pad(x, front, back, fill);
}

Value pad_with_border(Value x, const Shape& before, const Shape& after, Border border) {
  if (std::ssize(before) != x.rank() || std::ssize(after) != x.rank())
    reject("the padding does not have one entry per axis");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (before[axis] == 0 && after[axis] == 0) continue;
    const Expr total = before[axis] + x.size(axis) + after[axis];
    x = narrow(x, axis, max(-before[axis], 0), x.size(axis) + min(before[axis], 0) + min(after[axis], 0));
    x = take(x, inside_border(iota(x.builder(), total) - max(before[axis], 0), x.size(axis), border), axis);
  }
  return x;
}

Value centre_to(Value x, std::int64_t axis, const Expr& size) {
  const Expr extra = size - x.size(axis);
  const Expr before = floordiv(max(extra, 0), 2) - floordiv(max(-extra, 0), 2);
  return pad_axis(x, axis, before, extra - before, 0);
}

Value depth_to_space(Value x, std::int64_t block, BlockOrder order) {
  x.expect_rank(4, 4);
  positive(block, "the block size");
  const Value blocks = order == BlockOrder::block_first
                           ? permute(reshape_axes(x, 1, 2, {block, block, -1}), {0, 3, 4, 1, 5, 2})
                           : permute(reshape_axes(x, 1, 2, {-1, block, block}), {0, 1, 4, 2, 5, 3});
  return reshape_axes(blocks, 2, 6, {x.size(2) * block, x.size(3) * block});
}

Value space_to_depth(Value x, std::int64_t block, BlockOrder order) {
  x.expect_rank(4, 4);
  positive(block, "the block size");
  const Value blocks = reshape_axes(x, 2, 4, {floordiv(x.size(2), block), block, floordiv(x.size(3), block), block});
  return reshape_axes(
      permute(blocks, order == BlockOrder::block_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}), 1, 4, {-1});
}

Value triangle(Value x, bool upper, const Operand& diagonal) {
  const Value offset = positions(x, -1) - positions(x, -2);
  return select(upper ? less_equal(diagonal, offset) : less_equal(offset, diagonal), x, 0);
}

Value eye(Builder& builder, const Expr& rows, const Expr& columns, std::int64_t diagonal, DType dtype) {
  return cast(equal(iota(builder, columns) - iota(builder, rows, 1), diagonal), dtype);
}

Value progression(Value start, Value step, const Expr& count) {
  return rounded_once(reshape(start, {}), [&](Value first) {
    const Value steps = cast(iota(start.builder(), count), first.dtype());
    if (ir::uniform_value(step.builder(), step.id()) != 1) return steps * reshape(step, {}) + first;
    return ir::uniform_value(start.builder(), start.id()) == 0 ? steps : steps + first;
  });
}

}  // namespace isobit::ops
