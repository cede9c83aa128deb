// Measures how large each float32 tensor of a graph becomes on sample inputs.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::canonical {

/// The largest finite magnitude in each tensor. Constants and views have 0, as has what no sample reached.
struct Peaks {
  std::vector<float> by_node;
  /// By control node, one for each of its bodies.
  std::map<ir::Id, std::vector<Peaks>> bodies;
};

/// A graph with the same inputs, whose only output is a vector of the peaks of one run. Each tensor is reduced as soon
/// as it is computed, so a run needs about as much memory as one of `graph` without fusion.
ir::Graph with_peaks_as_output(const ir::Graph& graph);

/// Combines the outputs of several runs of with_peaks_as_output(graph).
Peaks read_peaks(const ir::Graph& graph, std::span<const Tensor> runs);

}  // namespace isobit::canonical
