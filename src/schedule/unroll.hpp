#pragma once

#include "schedule/plan.hpp"

namespace isobit::schedule {

/// A pointwise kernel whose program does `factor` adjacent values of one index at once, and makes the loads that they
/// share only once. The factor must divide the index's extent.
Kernel unrolled(const Kernel& kernel, int index, int factor);

}  // namespace isobit::schedule
