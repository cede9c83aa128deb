#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Makes one wide matmul of those that share their left operand and have constant weights, such as the queries, keys
/// and values of attention. Maps that they all go on to apply, such as a bias, are merged with them.
ir::Graph merge_sibling_products(const ir::Graph& graph);

}  // namespace isobit::schedule
