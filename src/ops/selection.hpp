// Operators whose result's size depends on data. Each splits the run where it measures that size.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// The coordinates [rank, count] of the elements that are not zero, in row-major order.
Value nonzero(Value x);
/// The slices along `axis` at which the bool vector `keep` is true.
Value compress(Value x, Value keep, std::int64_t axis);

struct Unique {
  Value values;
  Value first;    // where each first occurs
  Value inverse;  // which of them each slice of the input is
  Value counts;
};
/// The distinct slices along `axis`, in ascending order or in that of their first occurrence. All NaNs are equal.
Unique unique(Value x, std::int64_t axis, bool sorted);

struct Suppression {
  /// Scalars.
  Value most_per_class, overlap_threshold;
  OptionalValue score_threshold{};
  /// A box is its centre and its size, and not two opposite corners.
  bool centred = false;
};
/// Rows of (sample, class, box) for boxes[batch, count, 4] and scores[batch, classes, count], best box first within
/// a class. A box is dropped if its intersection over union with a better one that is kept exceeds the threshold.
Value non_max_suppression(Value boxes, Value scores, const Suppression& how);

}  // namespace isobit::ops
