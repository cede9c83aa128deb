#pragma once

#include "ir/graph.hpp"

namespace isobit::ir {

/// Throws unless a run would know each symbol before it is used, and within the bounds that every use takes for
/// granted. Bodies are not looked into.
void check_symbols(const Graph& graph);

}  // namespace isobit::ir
