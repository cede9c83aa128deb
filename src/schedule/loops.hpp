#pragma once

#include "schedule/plan.hpp"

namespace isobit::schedule {

/// Orders the indices of a pointwise kernel, or those that a reduction keeps, as its memory lies, and merges those
/// that run on into each other. At least one remains.
void simplify_loops(Kernel& kernel);

}  // namespace isobit::schedule
