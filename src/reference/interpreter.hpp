// A plain interpreter of the IR. It shares no kernel with the back ends, so that it can judge them.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::reference {

/// Every float operation is computed in float64. `to_type` then rounds each node's result to the node's type.
/// `none` never rounds, not even in a cast, and returns every float output as float64.
enum class Rounding { none, to_type };

/// Runs a graph on host tensors, given in the order of its inputs. A float input may have any float type.
/// Throws if the inputs do not fit the graph or break one of its requirements.
std::vector<Tensor> run(const ir::Graph& graph, std::span<const Tensor> inputs, Rounding rounding = Rounding::none);

}  // namespace isobit::reference
