// Orders of a graph's nodes that follow from what each reads, its subgraphs included.
#pragma once

#include "onnx/proto.hpp"

namespace isobit::onnx::proto {

/// Puts each node after those that it reads, which converters often fail to do. A valid order stays as it is, and a
/// cycle is left for the translation to report.
void sort_nodes(std::vector<Node>& nodes);

/// The nodes' positions, in the order in which a depth-first search from `outputs` finishes them. Neither names nor the
/// order in the file change it, except for nodes that no output needs, which come last. A cycle gives the order of the
/// file.
std::vector<std::size_t> order_from_outputs(const std::vector<Node>& nodes, const Names& outputs);

}  // namespace isobit::onnx::proto
