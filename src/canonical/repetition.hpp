// Where a view repeats its elements, as one of a quantised tensor's scales does.
#pragma once

#include "ir/builder.hpp"

namespace isobit::canonical {

/// Along such an axis all elements are the same. Like any length that divides it, it is a length of their runs.
constexpr std::int64_t kWholeAxis = 0;

/// For each axis, a length such that the elements are the same within each run of it, counted from the first.
Ints repeated_runs(const ir::Builder& b, ir::Id id);

}  // namespace isobit::canonical
