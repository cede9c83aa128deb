#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Where a counted loop's product reads a carried tensor in another type, the loop carries that too. The kernel that
/// computes the tensor then writes both, which saves one kernel in each turn.
ir::Graph carry_casts(ir::Graph graph);

}  // namespace isobit::schedule
