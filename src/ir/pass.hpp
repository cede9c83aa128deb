// Lists of named steps that rewrite a graph.
#pragma once

#include <functional>
#include <initializer_list>

#include "base/dump.hpp"
#include "ir/graph.hpp"

namespace isobit::ir {

using Rewrite = std::function<Graph(Graph)>;

struct Pass {
  /// That of its file in a dump.
  std::string_view name;
  Rewrite run;
  bool is_wanted = true;
};

/// Runs them in order, and dumps the graph after each.
Graph run_passes(Graph graph, std::initializer_list<Pass> passes, const Dump& dump);

/// Applies `rewrite` to the bodies of branches and loops, innermost first, and then to the graph itself.
Rewrite in_bodies_too(Rewrite rewrite);

/// Applies `rewrite` to the bodies of one node.
void rewrite_bodies(Node& node, const Rewrite& rewrite);

}  // namespace isobit::ir
