#include "ops/selection.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/control.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

/// A measured count that is at most `most`, in a form from which that bound can be read before a run.
Expr measured_count(Value count, const Expr& most) {
  const std::string name = format("count{}", count.builder().symbols().size());
  const Bounds bounds{0, std::clamp<std::int64_t>(most.bounds().high, 0, kLargestSize)};
  return min(count.builder().measure(reshape(count, {}).id(), name, bounds), most);
}

/// The flat positions at which `mask` is true, of which there are at most `most`.
Value true_positions(Value mask, const Expr& most) {
  mask = reshape(mask, {-1});
  const Expr count = measured_count(sum(cast(mask, DType::i64), {0}), most);
  return mask.sibling(mask.builder().sort(mask.id(), true, count));
}

/// For each position below `count`, how many of the ascending `marks` are at most that.
Value count_up_to(Value marks, const Expr& count) {
  // Comparing each position with a few marks takes one kernel, and marking and scanning takes several.
  constexpr std::int64_t kFew = 128;
  Builder& builder = marks.builder();
  if (marks.size(0).bounds().high <= kFew)
    return squeeze(sum(cast(less_equal(marks, iota(builder, count, 1)), DType::i64), {1}), {1});
  const Value ones = full(builder, DType::i64, marks.shape(), 1);
  return cumulative(Fn::add, scatter(full(builder, DType::i64, {count}, 0), {marks}, ones, Fn::add), 0);
}

Values coordinates(Value flat, const Shape& shape) {
  Values all;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    all.insert(all.begin(), flat % shape[axis]);
    flat = flat / shape[axis];
  }
  return all;
}

Value lexicographic_order(Value rows) {
  if (rows.size(1) == 1) return sort_order(pick(rows, 1, 0), 0, false);
  const Value backwards = flip(rows, 1);
  const auto by_column = [&](Body& body, Value column, const Values& order) {
    return Step{
        .state = {gather(order[0], {sort_order(gather(body.capture(backwards), {order[0], column}), 0, false)})}};
  };
  return repeat(rows.builder(), rows.size(1), {iota(rows.builder(), rows.size(0))}, by_column).state[0];
}

}  // namespace

Value nonzero(Value x) {
  const Value flat = true_positions(cast(x, DType::boolean), product(x.shape()));
  return x.rank() == 0 ? full(x.builder(), DType::i64, {0, flat.size(0)}, 0) : stack(coordinates(flat, x.shape()), 0);
}

Value compress(Value x, Value keep, std::int64_t axis) {
  keep.expect_rank(1, 1);
  return take(x, true_positions(cast(slice(keep, 0, 0, x.size(axis)), DType::boolean), keep.size(0)), axis);
}

Unique unique(Value x, std::int64_t axis, bool sorted) {
  const KeepFloat32 exact(x.builder());
  const Expr& length = x.size(axis);
  const Value moved = move_axis(x, axis, 0);
  const Value rows = reshape_axes(moved, 1, moved.rank(), {-1});
  const Value order = lexicographic_order(rows);
  const Value ordered = gather(rows, {order});
  const Value previous = pad_axis(ordered, 0, 1, -1, 0);
  Value same = equal(ordered, previous);
  if (is_float(x.dtype())) same = same | (map(Fn::is_nan, {ordered}) & map(Fn::is_nan, {previous}));
  const Value starts_run = equal(positions(order, 0), 0) | !pick(reduce(Fn::min, same, {1}), 1, 0);

  const Value starts = true_positions(starts_run, length);
  Value first = gather(order, {starts});
  Value inverse = scatter(order, {order}, cumulative(Fn::add, cast(starts_run, DType::i64), 0) - 1);
  Value counts = pad_axis(starts, 0, -1, 1, length) - starts;
  if (!sorted) {
    const Value by_occurrence = sort_order(first, 0, false);
    first = gather(first, {by_occurrence});
    counts = gather(counts, {by_occurrence});
    inverse = gather(sort_order(by_occurrence, 0, false), {inverse});
  }
  return {take(x, first, axis), first, inverse, counts};
}

Runs enumerate_runs(Value lengths, const Expr& most) {
  Builder& builder = lengths.builder();
  const Value ends = cumulative(Fn::add, lengths, 0);
  const Expr count = measured_count(sum(lengths, {0}), most);
  const Value run = count_up_to(ends, count);
  return {run, iota(builder, count) - gather(ends - lengths, {run})};
}

}  // namespace isobit::ops
