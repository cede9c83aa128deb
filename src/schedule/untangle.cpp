#include "schedule/untangle.hpp"

#include "schedule/indexing.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Op;

/// Far above what the layout changes of real networks reach, since those mostly undo each other.
constexpr std::int64_t kMostMentions = 128;

/// How often a position names an index. Unlike its complexity, this does not grow with the formulas of sizes.
std::int64_t mentions(const Index& position) {
  std::int64_t count = 0;
  for (const Expr& coordinate : position)
    coordinate.for_each_variable([&](const Atom& variable) { count += variable.kind == Atom::Kind::index ? 1 : 0; });
  return count;
}

/// Follows positions from readers to sources as a kernel's program will, and marks the views that need a stored input.
std::vector<bool> find_cuts(const ir::Graph& graph) {
  std::vector<bool> cuts(graph.nodes.size());
  std::vector<Index> longest(graph.nodes.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const ir::Node& node = graph[id];
    Index position = std::move(longest[id]);
    if (ir::is_view(node.op)) {
      if (position.empty()) position = index_variables(node.shape);
      position = source_index(node, graph[node.inputs[0]].shape, position);
    } else if (node.op != Op::map && node.op != Op::pad && node.op != Op::concat) {
      continue;
    }
    const std::int64_t length = mentions(position);
    cuts[id] = length > kMostMentions;
    for (const Id input : node.inputs) {
      const bool is_fill = graph[input].rank() == 0;
      if (!cuts[id] && !is_fill && length > mentions(longest[input])) longest[input] = position;
    }
  }
  return cuts;
}

}  // namespace

ir::Graph untangle_views(ir::Graph graph) {
  const std::vector<bool> cuts = find_cuts(graph);
  return ir::rewrite(std::move(graph), [&](ir::Builder& b, ir::Node node, Id old) {
    if (cuts[old]) node.inputs[0] = b.copy(node.inputs[0]);
    return b.add(std::move(node));
  });
}

}  // namespace isobit::schedule
