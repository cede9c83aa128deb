#pragma once

#include <functional>
#include <span>

#include "ir/graph.hpp"

namespace isobit::ir {

/// Told each condition on sizes that a node needs: a value that must not be negative, and what it means if it is.
using RequirementSink = std::function<void(const Expr&, const std::function<std::string()>&)>;

/// Throws unless a node's attributes, type and shape fit its inputs. `symbols` names sizes in messages.
void check_node(const Node& node, std::span<const Node* const> inputs, std::span<const std::string> symbols,
                const RequirementSink& require);

}  // namespace isobit::ir
