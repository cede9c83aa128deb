// Fills in the nodes that a result's errors come from, and the values of keep_fp32 that may remove them.
#pragma once

#include "check/checker.hpp"

namespace isobit::check {

void explain_rounding(const ir::Graph& graph, const std::vector<Contribution>& contributions, Findings& findings);

/// If the findings have inner tensors that overflowed, only their nodes are causes.
void explain_overflow(const ir::Graph& graph, const Storage& storage, const std::vector<Excess>& excesses,
                      Findings& findings);

}  // namespace isobit::check
