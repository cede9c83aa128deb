#pragma once

#include "schedule/fusion.hpp"

namespace isobit::schedule {

/// Turns groups into kernels and buffers. A tensor gets a buffer only if some kernel reads it from one.
Plan lower(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion);

}  // namespace isobit::schedule
