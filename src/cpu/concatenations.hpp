#pragma once

#include <vector>

#include "schedule/plan.hpp"

namespace isobit::cpu {

/// Cuts a pointwise kernel where a concatenation of fixed sizes changes parts. Each of the kernels that result computes
/// only its own part, and has the same slots.
std::vector<schedule::Kernel> split_at_concatenations(const schedule::Kernel& kernel);

}  // namespace isobit::cpu
