#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Stores a tensor where the views that lead to it have made positions too long to compute. Each reshape that follows
/// a transposition can multiply the length of a position's formula, so a chain of them grows exponentially.
ir::Graph untangle_views(ir::Graph graph);

}  // namespace isobit::schedule
