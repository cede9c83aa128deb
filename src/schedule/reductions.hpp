// Cuts a reduction into those that one kernel each runs well. Every cut follows the tree of the sum, and changes no
// bit.
#pragma once

#include "schedule/indexing.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {

/// Adds `node`, a reduction, to the graph, as one or several.
ir::Id add_reduction(ir::Builder& b, Layouts<ir::Builder>& layouts, const ir::Node& node, const Traits& traits);

}  // namespace isobit::schedule
