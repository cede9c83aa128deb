// Weights that are float32 in the graph, but were 16-bit when they were trained or stored.
#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Whether a float32 tensor only rearranges constants, each of whose elements is a finite number of the 16-bit type.
template <class Nodes>
bool fits_exactly(const Nodes& nodes, ir::Id id, DType half);

}  // namespace isobit::schedule
