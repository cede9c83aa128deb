#pragma once

#include "schedule/fusion.hpp"

namespace isobit::schedule {

/// Plans one body of a branch or a loop.
using BodyPlanner = std::function<Plan(const ir::Node& control, const ir::Graph& body)>;

/// Turns groups into kernels and buffers. A tensor gets a buffer only if some kernel reads it from one.
Plan lower(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion, const Turns& turns,
           const BodyPlanner& plan_body);

}  // namespace isobit::schedule
