#pragma once

#include "schedule/fusion.hpp"

namespace isobit::schedule {

/// Turns groups into kernels and buffers. A tensor gets a buffer only if some kernel reads it from one.
/// `plan_body` is called for the bodies of branches and loops.
Plan lower(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion,
           const std::function<Plan(const ir::Graph&)>& plan_body);

}  // namespace isobit::schedule
