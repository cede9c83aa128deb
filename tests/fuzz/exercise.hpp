// What the fuzzers share. Any bytes may be refused with an Error; every other way to end is a finding.
#pragma once

#include "ir/graph.hpp"
#include "isobit/isobit.hpp"

namespace isobit::fuzz {

/// Whether a graph is quick to compile and run. A valid model may take any time, and a loop need not end.
bool is_small(const ir::Graph& graph);

/// Runs a CPU engine once, with a small number for each size that it leaves open.
void run_once(const Engine& engine);

}  // namespace isobit::fuzz
