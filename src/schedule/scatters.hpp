#pragma once

#include "ir/builder.hpp"

namespace isobit::schedule {

/// Makes each scatter one into the rows of a matrix, with its updates sorted by row. Those of one row keep their order,
/// and those that are dropped come last. So each element of the result can find its own.
ir::Graph with_sorted_scatters(ir::Graph graph);

}  // namespace isobit::schedule
