// A graph as a protobuf message. The bytes of its constants lie outside the message, in the order of its nodes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::engine {

/// Appends the constants' bytes to `weights`.
std::string encode_graph(const ir::Graph& graph, std::vector<std::string_view>& weights);

/// Takes the constants' bytes from the front of `weights`, and checks them and every node.
ir::Graph decode_graph(std::string_view message, std::string_view& weights, int depth = 0);

}  // namespace isobit::engine
