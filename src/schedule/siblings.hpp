#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Widens products with constant weights, together with the maps that they go on to apply, such as a bias. Matmuls
/// that share their left operand, as the queries, keys and values of attention do, become one. A product whose
/// columns do not fill whole vectors gets columns of zeros, so that it can be stored in vectors.
ir::Graph merge_sibling_products(ir::Graph graph);

}  // namespace isobit::schedule
