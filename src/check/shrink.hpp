// The search for a small part of a model that still fails.
#pragma once

#include <functional>
#include <optional>
#include <vector>

namespace isobit::check {

/// Positions of nodes, ascending.
using Nodes = std::vector<int>;

/// `producers[i]` are the nodes whose outputs node i reads, all before it. `fails` tests a part of the model, and the
/// whole is known to fail. The search starts around `suspect`. No one node of the result can be left out.
Nodes shrink(const std::vector<Nodes>& producers, std::optional<int> suspect,
             const std::function<bool(const Nodes&)>& fails);

}  // namespace isobit::check
