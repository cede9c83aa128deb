// Views, joins and padding.
#include "ops/layout.hpp"

#include <algorithm>
#include <cmath>

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/indexing.hpp"
#include "ops/sizes.hpp"

namespace isobit::aten {
namespace {

Value swap_axes(Value x, std::int64_t a, std::int64_t b) {
  if (x.rank() < 2) return x;
  Ints order = ops::axis_range(0, x.rank());
  std::swap(order[x.axis(a)], order[x.axis(b)]);
  return permute(x, order);
}

Value expand(const Call& c) {
  c.ignore({"implicit"});
  Shape shape = c.sizes(1);
  const Value x = with_rank(c.tensor(), static_cast<int>(shape.size()));
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (shape[axis] == -1) shape[axis] = x.size(axis);
  }
  return broadcast(x, shape);
}

Value squeeze(const Call& c) {
  const Value x = c.tensor();
  if (x.rank() == 0) return x;
  Ints axes = c.has("dim") ? c.integers("dim") : ops::axis_range(0, x.rank());
  for (const std::int64_t axis : axes) {
    // A rank is fixed, so an axis that the trace kept must never be one that PyTorch would drop.
    if (x.size(axis) != 1)
      c.builder().require_nonnegative(max(x.size(axis) - 2, -x.size(axis)), "it would also drop an axis that varies");
  }
  std::erase_if(axes, [&](std::int64_t axis) { return x.size(axis) != 1; });
  return ops::squeeze(x, axes);
}

Expr from_front(const Expr& position, const Expr& size) { return position + size * ops::is_positive(-position); }

Expr start_of(const Call& c) { return c.has("start") ? c.size("start") : 0; }

Value slice(const Call& c) {
  const Expr end = c.has("end") ? c.size("end") : kLargestSize;
  return ops::slice(c.tensor(), c.integer("dim"), start_of(c), end, c.integer("step"));
}

Value operand(Value x, int position) { return x.sibling(x.node().inputs[position]); }

/// Where `changed` differs from `original`, if it is a result of `overwrite`.
OptionalValue assignment_mask(Value changed, Value original) {
  if (!changed.node().is(Fn::select) || operand(changed, 2).id() != original.id()) return std::nullopt;
  const Value mask = operand(changed, 0);
  const Value placed = operand(changed, 1);
  if (placed.node().op != ir::Op::pad || mask.node().op != ir::Op::broadcast) return std::nullopt;
  const std::optional<double> fill = ir::uniform_value(changed.builder(), operand(placed, 1).id());
  const bool crops = !std::ranges::all_of(ops::axis_range(0, placed.rank()), [&](std::int64_t axis) {
    const Expr& before = placed.node().exprs[axis];
    return before.is_nonnegative() && (placed.size(axis) - before - operand(placed, 0).size(axis)).is_nonnegative();
  });
  return fill == 0 && !std::signbit(*fill) && !crops ? OptionalValue(operand(mask, 0)) : std::nullopt;
}

/// x with `part` written from `start` on, as a choice between two tensors, which fuses.
Value overwrite(Value x, Value part, int axis, const Expr& start, std::int64_t step) {
  part = cast(part, x.dtype());
  if (step > 1) {
    part = pad_axis(unsqueeze(part, {axis + 1}), axis + 1, 0, step - 1, 0);
    part = reshape_axes(part, axis, axis + 2, {part.size(axis) * step});
  }
  const Expr end = start + part.size(axis);
  const Value position = positions(x, axis);
  OptionalValue inside;
  const auto restrict_to = [&](Value condition) { inside = inside ? *inside & condition : condition; };
  if (start != 0) restrict_to(less_equal(start, position));
  if (end != x.size(axis)) restrict_to(less(position, end));
  if (step > 1) restrict_to(equal((position - start) % step, 0));
  Shape before(x.rank());
  before[axis] = start;
  // PyTorch spells x[a:b, c:d] = y as one assignment inside another. Joined, they read x once.
  const OptionalValue inner = step == 1 ? assignment_mask(part, narrow(x, axis, start, part.size(axis))) : std::nullopt;
  if (inner && inner->size(axis) == 1) {
    restrict_to(*inner);
    part = operand(part, 1);
    for (int i = 0; i < x.rank(); ++i) before[i] = before[i] + part.node().exprs[i];
    part = operand(part, 0);
  }
  Shape after(x.rank());
  for (int i = 0; i < x.rank(); ++i) after[i] = x.size(i) - before[i] - part.size(i);
  const Value placed = pad(part, before, after, 0);
  return inside ? select(*inside, placed, x) : placed;
}

Value slice_scatter(const Call& c) {
  c.ignore({"end"});
  const Value x = c.tensor();
  const int axis = x.axis(c.integer("dim"));
  const Expr start = min(max(from_front(start_of(c), x.size(axis)), 0), x.size(axis));
  return overwrite(x, c.tensor(1), axis, start, c.integer("step"));
}

Value select_scatter(const Call& c) {
  const Value x = c.tensor();
  const int axis = x.axis(c.integer("dim"));
  return overwrite(x, unsqueeze(c.tensor(1), {axis}), axis, from_front(c.size("index"), x.size(axis)), 1);
}

/// The order of x's axes with the two of a diagonal at the end.
Ints diagonal_order(const Call& c) {
  const Value x = c.tensor();
  const Ints pair{x.axis(c.integer("dim1")), x.axis(c.integer("dim2"))};
  Ints order = ops::axis_range(0, x.rank());
  std::erase_if(order, [&](std::int64_t axis) { return axis == pair[0] || axis == pair[1]; });
  order.insert(order.end(), pair.begin(), pair.end());
  return order;
}

Value diagonal(const Call& c) {
  const Value x = permute(c.tensor(), diagonal_order(c));
  const std::int64_t offset = c.integer("offset");
  const Expr row = std::max<std::int64_t>(-offset, 0);
  const Expr column = std::max<std::int64_t>(offset, 0);
  const Expr count = max(min(x.size(-2) - row, x.size(-1) - column), 0);
  const Value flat = reshape_axes(x, x.rank() - 2, x.rank(), {x.size(-2) * x.size(-1)});
  const Expr first = row * x.size(-1) + column;
  if (const std::optional<std::int64_t> width = x.size(-1).constant())
    return narrow(flat, -1, count == 0 ? 0 : first, count, *width + 1);
  return take(flat, ops::iota(c.builder(), count) * (x.size(-1) + 1) + first, -1);
}

Value diagonal_scatter(const Call& c) {
  const Ints order = diagonal_order(c);
  const Value x = permute(c.tensor(), order);
  const Value part = c.converted(1, c.dtype());
  const std::int64_t offset = c.integer("offset");
  // An upper diagonal has its element i in row i, and a lower one in column i.
  const Value spread = pad_axis(part, -1, 0, x.size(offset >= 0 ? -2 : -1) - part.size(-1), 0);
  const Value inside = equal(positions(x, -1) - positions(x, -2), offset);
  return permute(select(inside, unsqueeze(spread, {offset >= 0 ? -1 : -2}), x), ir::inverse_order(order));
}

Value unfold(const Call& c) {
  const Value x = c.tensor();
  if (x.rank() == 0) return narrow(with_rank(x, 1), 0, 0, c.size("size"));
  const int axis = x.axis(c.integer("dimension"));
  const std::int64_t step = ops::positive(c.integer("step"), "the step");
  const Expr count = floordiv(x.size(axis) - c.size("size"), step) + 1;
  return move_axis(x.sibling(c.builder().window(x.id(), axis, count, c.size("size"), step, 1)), axis + 1, -1);
}

Value concat(const Call& c) {
  Values parts = c.tensors(0);
  for (Value& part : parts) part = cast(part, c.dtype());
  return ops::concat(parts, c.integer("dim"));
}

Value flip(const Call& c) {
  Value x = c.tensor();
  for (const std::int64_t axis : c.integers(1)) x = ops::flip(x, axis);
  return x;
}

Value roll_axis(Value x, std::int64_t axis, const Expr& shift) {
  const Expr& size = x.size(axis);
  const Expr moved = mod(shift, size);
  if (moved == 0 || size == 0) return x;
  return ops::concat({narrow(x, axis, size - moved, moved), narrow(x, axis, 0, size - moved)}, axis);
}

Value roll(const Call& c) {
  Value x = c.tensor();
  const Shape shifts = c.sizes("shifts");
  const Ints axes = c.integers("dims");
  if (axes.empty()) return reshape(roll_axis(reshape(x, {-1}), 0, shifts.at(0)), x.shape());
  for (std::size_t i = 0; i < axes.size(); ++i) x = roll_axis(x, axes[i], shifts.at(i));
  return x;
}

/// The amounts before (side 0) or after (side 1) each axis. PyTorch lists both, from the last axis on.
Shape amounts(const Call& c, std::size_t side) {
  const Shape listed = c.sizes(1);
  Shape amounts(c.tensor().rank());
  for (std::size_t i = 0; 2 * i + side < listed.size(); ++i) amounts.at(amounts.size() - 1 - i) = listed[2 * i + side];
  return amounts;
}

template <ops::Border border>
Value pad_with(const Call& c) {
  const Shape listed = c.sizes(1);
  if (!std::ranges::all_of(listed, &Expr::is_nonnegative)) fail("its padding may be negative");
  return pad_with_border(c.tensor(), amounts(c, 0), amounts(c, 1), border);
}

}  // namespace

void add_layout(OperatorTable& table) {
  table.add("alias detach", [](const Call& c) { return c.tensor(); });
  table.add("view _unsafe_view", [](const Call& c) { return reshape(c.tensor(), c.sizes(1)); });
  table.add("permute", [](const Call& c) { return permute(c.tensor(), c.integers(1)); });
  table.add("transpose.int", [](const Call& c) { return swap_axes(c.tensor(), c.integer(1), c.integer(2)); });
  table.add("t", [](const Call& c) { return swap_axes(c.tensor(), 0, 1); });
  table.add("expand", expand);
  table.add("squeeze squeeze.dim squeeze.dims", squeeze);
  table.add("unsqueeze", [](const Call& c) { return unsqueeze(c.tensor(), {c.integer(1)}); });
  table.add("slice.Tensor", slice);
  table.add("select.int", [](const Call& c) {
    return pick(c.tensor(), c.integer(1), from_front(c.size(2), c.tensor().size(c.integer(1))));
  });
  table.add("split_with_sizes", [](const Call& c) { return split(c.tensor(), c.integer("dim"), c.sizes(1)); });
  table.add("diagonal", diagonal);
  table.add("unfold", unfold);

  table.add("cat", concat);
  table.add("slice_scatter", slice_scatter);
  table.add("select_scatter", select_scatter);
  table.add("diagonal_scatter", diagonal_scatter);
  table.add("flip", flip);
  table.add("roll", roll);
  table.add("repeat", [](const Call& c) {
    const Shape repeats = c.sizes(1);
    return tile(with_rank(c.tensor(), static_cast<int>(repeats.size())), repeats);
  });
  table.add("tril", [](const Call& c) { return triangle(c.tensor(), false, c.size(1)); });
  table.add("triu", [](const Call& c) { return triangle(c.tensor(), true, c.size(1)); });

  table.add("constant_pad_nd",
            [](const Call& c) { return pad(c.tensor(), amounts(c, 0), amounts(c, 1), c.converted(2, c.dtype())); });
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d", pad_with<ops::Border::reflect>);
  table.add("replication_pad1d replication_pad2d replication_pad3d", pad_with<ops::Border::edge>);
}

}  // namespace isobit::aten
