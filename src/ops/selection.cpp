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
  const Value ones = cast(mask, DType::i64);
  const Expr count = measured_count(sum(ones, {0}), most);
  const Value target = select(mask, cumulative(Fn::add, ones, 0) - 1, count);
  return scatter(full(mask.builder(), DType::i64, {count}, 0), {target}, positions(mask, 0));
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

/// Boxes as their low and high corners, each with two coordinates in the last axis.
struct Boxes {
  Value low, high;
};

Value area(Value sides) { return pick(sides, -1, 0) * pick(sides, -1, 1); }

Value intersection_over_union(const Boxes& a, const Boxes& b) {
  const Value shared = area(maximum(minimum(a.high, b.high) - maximum(a.low, b.low), 0));
  return shared / (area(a.high - a.low) + area(b.high - b.low) - shared);
}

Boxes corners_of(Value boxes, bool centred) {
  const Value first = narrow(boxes, -1, 0, 2);
  const Value second = narrow(boxes, -1, 2, 2);
  return centred ? Boxes{first - second / 2, first + second / 2}
                 : Boxes{minimum(first, second), maximum(first, second)};
}

Value any(Value mask) { return reduce(Fn::max, mask, axis_range(0, mask.rank())); }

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

Value non_max_suppression(Value boxes, Value scores, const Suppression& how) {
  boxes.expect_rank(3, 3);
  scores.expect_rank(3, 3);
  Builder& builder = boxes.builder();
  const KeepFloat32 exact(builder);
  builder.require_equal(boxes.size(0), scores.size(0), "the boxes and the scores differ in batch size");
  builder.require_equal(boxes.size(1), scores.size(2), "the boxes and the scores differ in number");
  scores = widen(scores);

  // Only the boxes above the threshold take part, best first.
  const Value eligible = how.score_threshold ? less(widen(*how.score_threshold), scores) : !map(Fn::is_nan, {scores});
  const Value per_class = sum(cast(eligible, DType::i64), {2});
  const Expr candidates = measured_count(maximum(reduce(Fn::max, per_class, {0, 1}), 0), scores.size(2));
  const Value order = narrow(sort_order(select(eligible, -scores, std::numeric_limits<double>::quiet_NaN()), 2, false),
                             2, 0, candidates);
  const Value ranked = gather(widen(boxes), {positions(order, 0), order});
  const Value open = less(positions(order, 2), per_class);

  // Each iteration keeps the best open box of every class.
  const auto keep_best = [&](Body& body, Value, const Values& state) {
    const Value all = body.capture(ranked);
    const Value rank = positions(state[0], 2);
    const Value best = reduce(Fn::min, select(state[0], rank, state[0].size(2)), {2});
    const Value best_box = gather(all, {positions(best, 0), positions(best, 1), best});
    const Value overlap = intersection_over_union(corners_of(all, how.centred), corners_of(best_box, how.centred));
    const Value still_open = state[0] & less(best, rank) & !less(widen(body.capture(how.overlap_threshold)), overlap);
    return Step{.state = {still_open, state[1] | equal(rank, best)}, .proceed = any(still_open)};
  };
  const Value kept =
      loop(any(open), how.most_per_class, {open, full(builder, DType::boolean, open.shape(), 0)}, keep_best).state[1];

  const std::optional<Shape> limit = known_integers(how.most_per_class);
  const Expr most = limit ? min(max(limit->front(), 0), scores.size(2)) : scores.size(2);
  const Value flat = true_positions(kept, scores.size(0) * scores.size(1) * most);
  const Values place = coordinates(flat, kept.shape());
  return stack({place[0], place[1], gather(order, place)}, 1);
}

}  // namespace isobit::ops
