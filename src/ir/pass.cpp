#include "ir/pass.hpp"

#include "base/text.hpp"

namespace isobit::ir {
namespace {

Graph rewrite_everywhere(Graph graph, const Rewrite& rewrite) {
  for (Node& node : graph.nodes)
    rewrite_bodies(node, [&](Graph body) { return rewrite_everywhere(std::move(body), rewrite); });
  return rewrite(std::move(graph));
}

}  // namespace

Graph run_passes(Graph graph, std::initializer_list<Pass> passes, const Dump& dump) {
  for (const Pass& pass : passes) {
    if (!pass.is_wanted) continue;
    graph = pass.run(std::move(graph));
    if (dump.is_enabled()) dump.write(format("{}.txt", pass.name), to_string(graph));
  }
  return graph;
}

Rewrite in_bodies_too(Rewrite rewrite) {
  return [rewrite = std::move(rewrite)](Graph graph) { return rewrite_everywhere(std::move(graph), rewrite); };
}

void rewrite_bodies(Node& node, const Rewrite& rewrite) {
  for (std::shared_ptr<const Graph>& body : node.bodies) body = std::make_shared<const Graph>(rewrite(*body));
}

}  // namespace isobit::ir
