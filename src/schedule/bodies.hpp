// What scheduling does for the body of a loop, beyond what it does for any graph.
#pragma once

#include <vector>

#include "canonical/canonical.hpp"
#include "schedule/indexing.hpp"
#include "schedule/plan.hpp"

namespace isobit::schedule {

/// How a graph is repeated. The default is for one that runs once.
struct Turns {
  bool is_loop = false;
  /// The first `carried` inputs change from turn to turn.
  std::int64_t carried = 0;
  /// Of a counted loop: the symbol that numbers the turn, that symbol as an expression, and the outputs that are
  /// slices.
  int symbol = -1;
  Expr number{};
  std::int64_t stacked = 0;

  [[nodiscard]] bool stacks(int output) const { return output < stacked; }
  /// A slice lies behind those of the earlier turns.
  [[nodiscard]] Layout output_layout(int output, const Shape& shape) const;
  /// By node, whether it must be computed in each turn.
  [[nodiscard]] std::vector<bool> varying_nodes(const ir::Graph& graph) const;
};

struct Body {
  ir::Graph graph;
  Turns turns;
};

/// A body of `control`, which is a node of `outer`. A loop's sizes get the bounds that they have outside. A counted
/// loop's turn becomes a symbol instead of an input, and a lookup at a position that steps with it becomes a view.
Body specialise_body(const ir::Graph& outer, const ir::Node& control, const ir::Graph& body,
                     const canonical::Evaluator& evaluate);

/// Whether a node is the result of a step that writes into memory which the plan has laid out: a plugin or a counted
/// loop.
bool is_placed_result(const ir::Graph& graph, ir::Id id);

/// Reorders the kernels and sets `invariant_kernels`. `varies` tells for each whether it computes a varying node.
void move_invariants_first(Plan& plan, const std::vector<bool>& varies);

}  // namespace isobit::schedule
