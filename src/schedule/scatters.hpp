#pragma once

#include "ir/builder.hpp"
#include "schedule/plan.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {

/// Makes each scatter one into the rows of a matrix, with its updates sorted by row. Those of one row keep their order,
/// and those that are dropped come last. So each element of the result can find its own.
ir::Graph with_sorted_scatters(ir::Graph graph);

/// Turns the scatters that lead from a state's input to its output into updates, if nothing else reads what they
/// overwrite.
ir::Graph with_updates_in_place(ir::Graph graph, std::span<const StatePair> state, const Traits& traits);

}  // namespace isobit::schedule
