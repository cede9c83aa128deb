#include "schedule/carried_casts.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/builder.hpp"

namespace isobit::schedule {
namespace {

using ir::Graph;
using ir::Id;
using ir::Node;
using ir::Op;

std::int64_t count_carried(const Node& loop, const Graph& body) {
  return std::ssize(body.outputs) - loop.as<ir::attr::Control>().stacked;
}

/// The casts of carried inputs that a product reads.
std::set<Id> find_casts(const Node& loop) {
  std::set<Id> casts;
  if (!ir::is_counted_loop(loop)) return casts;
  const Graph& body = *loop.bodies[0];
  for (const Node& node : body.nodes) {
    for (const Id operand : node.inputs) {
      const Id base = ir::base_of(body, operand);
      if (!ir::multiplies(node.op) || !body[base].is(ir::Fn::cast)) continue;
      const Node& source = body[body[base].inputs[0]];
      if (source.op == Op::input && source.as<ir::attr::Position>().index < count_carried(loop, body))
        casts.insert(base);
    }
  }
  return casts;
}

/// Makes the node `cast` the body's last carried input.
void carry(ir::Builder& b, Node& loop, Graph& body, Id cast) {
  const std::int64_t carried = count_carried(loop, body);
  Node next = body[cast];
  const std::int64_t source = body[next.inputs[0]].as<ir::attr::Position>().index;
  const Id start = b.cast(loop.inputs[source], next.dtype);
  loop.inputs.insert(loop.inputs.begin() + carried, start);
  loop.exprs.insert(loop.exprs.end(), b.shape(start).begin(), b.shape(start).end());

  for (const ir::Port& later : std::span(body.inputs).subspan(carried))
    ++body.nodes[later.id].as<ir::attr::Position>().index;
  body.nodes[cast] = {
      .op = Op::input, .dtype = next.dtype, .shape = next.shape, .attributes = ir::attr::Position{carried}};
  body.inputs.insert(body.inputs.begin() + carried, {body.inputs[source].name + " cast", cast});
  next.inputs = {body.outputs[loop.as<ir::attr::Control>().stacked + source].id};
  body.outputs.push_back({"", body.size()});
  body.nodes.push_back(std::move(next));
}

}  // namespace

Graph carry_casts(Graph graph) {
  if (std::ranges::all_of(graph.nodes, [](const Node& node) { return find_casts(node).empty(); })) return graph;
  return ir::rewrite(std::move(graph), [](ir::Builder& b, Node node, Id) {
    if (const std::set<Id> casts = find_casts(node); !casts.empty()) {
      Graph body = *node.bodies[0];
      for (const Id cast : casts) carry(b, node, body, cast);
      node.bodies[0] = std::make_shared<const Graph>(std::move(body));
    }
    return b.add(std::move(node));
  });
}

}  // namespace isobit::schedule
