// Lists of tensors of one type and rank, whose number and sizes only a run knows.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

struct Ragged {
  /// The elements of one tensor after another, each with its axis `leading` moved to the front.
  Value elements;
  /// int64 [tensors, rank].
  Value shapes;
  /// It has no elements. After its first axis it has the sizes that all tensors share, and 0 where they may vary.
  Value shared;
  std::vector<bool> varies;
  int leading = 0;

  [[nodiscard]] const Expr& count() const { return shapes.size(0); }
};

/// Of sizes that are known where they are the same for all tensors.
Ragged make_ragged(Value elements, Value shapes, const std::vector<std::optional<Expr>>& sizes, int leading);
/// From at least one tensor, and from the slices of one along its first axis.
Ragged ragged_of(const Values& tensors, int leading = 0);
Ragged ragged_of_slices(Value stacked, int leading = 0);
/// Consecutive parts of x, whose sizes along `axis` are in the vector `lengths`.
Ragged split_ragged(Value x, int axis, Value lengths);
/// Both have the same leading axis.
Ragged joined(const Ragged& front, const Ragged& back);

// These measure the sizes that vary, which splits the run. It fails if they do not fit together.

/// A negative position counts from the end.
Value tensor_at(const Ragged& list, Value position);
Value concat(const Ragged& list, std::int64_t axis);
/// Along a new first axis.
Value stack(const Ragged& list);

}  // namespace isobit::ops
