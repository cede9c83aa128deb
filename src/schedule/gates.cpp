#include "schedule/gates.hpp"

#include <algorithm>
#include <set>

#include "ir/builder.hpp"

#include "ir/weight_blocks.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;

template <class Nodes>
bool is_weight(const Nodes& nodes, Id id) {
  return nodes[ir::base_of(nodes, id)].op == Op::constant;
}

class GateFinder {
 public:
  explicit GateFinder(const ir::Graph& graph) : graph_(graph), readers_(graph.nodes.size()) {
    for (const ir::Port& port : graph.outputs) readers_[port.id].insert(-1);
    for (Id id = 0; id < graph.size(); ++id) {
      for (const Id input : graph[id].inputs) readers_[input].insert(id);
    }
  }

  [[nodiscard]] std::set<Id> halves() const {
    std::set<Id> found;
    for (Id id = 0; id < graph_.size(); ++id) {
      const std::set<Id>& readers = readers_[id];
      if (readers.size() == 2 && std::ranges::all_of(readers, [&](Id reader) { return is_half_for_maps(reader); }) &&
          ends_a_product(id))
        found.insert(readers.begin(), readers.end());
    }
    return found;
  }

 private:
  [[nodiscard]] bool is_half_for_maps(Id id) const {
    if (id < 0 || graph_[id].op != Op::slice) return false;
    const Node& slice = graph_[id];
    Shape whole = slice.shape;
    whole.back() = whole.back() * 2;
    return whole == graph_[slice.inputs[0]].shape && whole.back().constant() && slice.exprs.back().constant() &&
           std::ranges::count(slice.as<ir::attr::Slice>().steps, 1) == slice.rank() &&
           std::ranges::all_of(readers_[id], [&](Id reader) { return reader >= 0 && graph_[reader].op == Op::map; });
  }

  /// Whether it is a matmul by weights, perhaps after maps with weights, and nothing else reads the steps between.
  [[nodiscard]] bool ends_a_product(Id id) const {
    const Node& node = graph_[id];
    const auto varies = [&](Id input) { return !is_weight(graph_, input); };
    if (node.op != Op::matmul && node.op != Op::map) return false;
    if (node.op == Op::matmul)
      return (node.inputs.size() == 2 || ir::has_weight_blocks(node)) &&
             std::ranges::none_of(std::span(node.inputs).subspan(1), varies);
    if (std::ranges::count_if(node.inputs, varies) != 1) return false;
    const Id source = *std::ranges::find_if(node.inputs, varies);
    return readers_[source].size() == 1 && ends_a_product(source);
  }

  const ir::Graph& graph_;
  /// -1 stands for an output.
  std::vector<std::set<Id>> readers_;
};

Id columns_of(ir::Builder& b, Id id, const Expr& start, const Expr& size) {
  if (is_weight(b, id)) return b.slice_axis(id, b.rank(id) - 1, start, size);
  Node node = b[id];
  for (Id& input : std::span(node.inputs).subspan(node.op == Op::matmul ? 1 : 0))
    input = columns_of(b, input, start, size);
  node.shape.back() = size;
  b.continue_origin(node);
  return b.add(std::move(node));
}

}  // namespace

ir::Graph split_gated_products(ir::Graph graph) {
  const std::set<Id> halves = GateFinder(graph).halves();
  if (halves.empty()) return graph;
  return ir::rewrite(std::move(graph), [&](ir::Builder& b, Node node, Id id) {
    return halves.contains(id) ? columns_of(b, node.inputs[0], node.exprs.back(), node.shape.back())
                               : b.add(std::move(node));
  });
}

}  // namespace isobit::schedule
