#pragma once

#include "canonical/canonical.hpp"

namespace isobit::schedule {

/// Turns a constant that repeats along an axis into a broadcast, and shrinks the maps that read it likewise. Exporters
/// write a mask that is the same for every query or every sample at its full size.
ir::Graph without_repeats(ir::Graph graph, const canonical::Evaluator& evaluate);

}  // namespace isobit::schedule
