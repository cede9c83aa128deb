// A gated unit whose two halves come from one product, as in GEGLU.
#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Gives each half a product of its own, so that the gate joins an epilogue and needs no kernel.
ir::Graph split_gated_products(ir::Graph graph);

}  // namespace isobit::schedule
