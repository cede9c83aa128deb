#include "ops/detection.hpp"

#include <cmath>

#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"
#include "ops/selection.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

Value first_pair(Value boxes) { return narrow(boxes, -1, 0, 2); }
Value second_pair(Value boxes) { return narrow(boxes, -1, 2, 2); }

/// The low corner and the high one.
Value corners_of(Value boxes, bool centred) {
  const Value first = first_pair(boxes), second = second_pair(boxes);
  return centred ? concat({first - second / 2, first + second / 2}, -1)
                 : concat({minimum(first, second), maximum(first, second)}, -1);
}

/// Corners move by the offsets. A centre moves by a multiple of the size, and the size grows by an exponential.
Value placed_by(Value anchors, Value offsets, bool centred) {
  if (!centred) return corners_of(offsets, false) + corners_of(anchors, false);
  const Value size = second_pair(anchors);
  return concat({first_pair(offsets) * size + first_pair(anchors), exp(second_pair(offsets)) * size}, -1);
}

/// Builder::suppress, as wide as the limit allows.
Value kept_boxes(Value boxes, Value scores, const Suppression& how) {
  Builder& builder = boxes.builder();
  const auto real = [](Value x) { return cast(x, DType::f32); };
  const std::optional<Shape> limit = known_integers(how.most_per_class);
  const Expr width = limit ? min(max(limit->front(), 0), scores.size(2)) : scores.size(2);
  const Value least = how.score_threshold ? real(*how.score_threshold) : full(builder, DType::f32, {}, kNaN);
  return boxes.sibling(builder.suppress(corners_of(real(boxes), how.centred).id(), real(scores).id(),
                                        cast(how.most_per_class, DType::i64).id(), real(how.overlap_threshold).id(),
                                        least.id(), width));
}

/// Candidates are numbered as the elements of scores[batch, count, classes] are within a sample. The result
/// [batch, some] has the numbers of those that are kept, and -1 elsewhere. `boxes` has four axes.
Value kept_candidates(Value boxes, Value scores, const Detector& how) {
  Builder& builder = boxes.builder();
  const auto just_below = [&](double threshold) {
    return full(builder, DType::f32, {}, std::nextafter(static_cast<float>(threshold), -HUGE_VALF));
  };
  const double least = how.score_threshold;
  const double logit = least <= 0 ? -kInfinity : least >= 1 ? kInfinity : std::log(least / (1 - least));
  const Suppression limits{full(builder, DType::i64, {}, how.most), just_below(how.overlap_threshold),
                           just_below(how.applies_sigmoid ? logit : least), how.centred};
  const Expr &batch = scores.size(0), &count = scores.size(1), &classes = scores.size(2);
  if (how.ignores_classes) {
    const Value all = reshape(broadcast(boxes, {batch, count, classes, 4}), {batch, count * classes, 4});
    return squeeze(kept_boxes(all, reshape(scores, {batch, 1, count * classes}), limits), {1});
  }
  const Expr samples = batch * boxes.size(2);
  const Value by_class = reshape(transpose(scores), {samples, boxes.size(2) == 1 ? classes : 1, count});
  const Value rows = kept_boxes(reshape(move_axis(boxes, 2, 1), {samples, count, 4}), by_class, limits);
  const Value kept = reshape(rows, {batch, classes, rows.size(2)});
  return reshape_axes(select(less(kept, 0), -1, kept * classes + positions(kept, 1)), 1, 3, {classes * rows.size(2)});
}

}  // namespace

Value non_max_suppression(Value boxes, Value scores, const Suppression& how) {
  boxes.expect_rank(3, 3);
  scores.expect_rank(3, 3);
  Builder& builder = boxes.builder();
  const KeepFloat32 exact(builder);
  builder.require_equal(boxes.size(0), scores.size(0), "the boxes and the scores differ in batch size");
  builder.require_equal(boxes.size(1), scores.size(2), "the boxes and the scores differ in number");
  builder.require_equal(boxes.size(2), 4, "a box does not have four numbers");
  const Value kept = kept_boxes(boxes, scores, how);
  const Value counts = sum(cast(less_equal(0, kept), DType::i64), {2});
  const auto [row, rank] = enumerate_runs(reshape(counts, {kept.size(0) * kept.size(1)}), product(kept.shape()));
  const Value sample = row / kept.size(1), label = row % kept.size(1);
  return stack({sample, label, gather(kept, {sample, label, rank})}, 1);
}

Detections detect(Value boxes, Value scores, const Detector& how) {
  scores.expect_rank(3, 3);
  boxes.expect_rank(3, 4);
  Builder& builder = boxes.builder();
  const KeepFloat32 exact(builder);
  const DType dtype = scores.dtype();
  const Expr classes = scores.size(2);
  boxes = widen(boxes.rank() == 3 ? unsqueeze(boxes, {2}) : boxes);
  builder.require_equal(boxes.size(0), scores.size(0), "the boxes and the scores differ in batch size");
  builder.require_equal(boxes.size(1), scores.size(1), "the boxes and the scores differ in number");
  builder.require_equal(boxes.size(3), 4, "a box does not have four numbers");
  if (boxes.size(2) != 1) boxes = broadcast(boxes, joined(scores.shape(), {4}));
  if (how.anchors) boxes = placed_by(unsqueeze(widen(*how.anchors), {2}), boxes, how.centred);
  scores = widen(scores);
  if (how.background >= 0) scores = select(equal(positions(scores, 2), how.background), kNaN, scores);

  Value kept = kept_candidates(boxes, scores, how);
  kept = pad_axis(kept, 1, 0, max(positive(how.most, "the number of detections") - kept.size(1), 0), -1);
  const Value sample = positions(kept, 0);
  const auto score_of = [&](Value number) { return gather(scores, {sample, number / classes, number % classes}); };
  // NaN sorts last.
  const Value order = top_k(select(less(kept, 0), kNaN, -score_of(kept)), how.most, 1, false).indices;
  const Value best = take_along(kept, order, 1), is_found = less_equal(0, best);
  const Value box = gather(boxes, {sample, best / classes, best % classes});
  const Value score = how.applies_sigmoid ? map(Fn::sigmoid, {score_of(best)}) : score_of(best);
  return {sum(cast(is_found, DType::i32), {1}),
          cast(select(unsqueeze(is_found, {2}), how.centred ? corners_of(box, true) : box, 0), dtype),
          cast(select(is_found, score, 0), dtype), cast(select(is_found, best % classes, 0), DType::i32)};
}

}  // namespace isobit::ops
