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

struct Runs {
  Value run, place;
};
/// For runs of the int64 `lengths` that follow each other: which one each element is in, and its place there.
/// There are at most `most` elements.
Runs enumerate_runs(Value lengths, const Expr& most);

}  // namespace isobit::ops
