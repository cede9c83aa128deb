#include "schedule/siblings.hpp"

#include <algorithm>
#include <map>

#include "ir/builder.hpp"
#include "schedule/indexing.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Id;
using ir::Node;
using ir::Op;

/// The matmuls, then each map that all of them apply: one node per sibling at every level.
using Family = std::vector<std::vector<Id>>;

class Merger {
 public:
  explicit Merger(const ir::Graph& graph) : graph_(graph), readers_(graph.nodes.size()) {
    std::map<std::pair<Id, DType>, std::vector<Id>> siblings;
    for (const ir::Port& port : graph.outputs) readers_[port.id].push_back(-1);
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      for (const Id input : node.inputs) readers_[input].push_back(id);
      const bool has_weights = node.op == Op::matmul && graph[node.inputs[1]].rank() == 2 && is_fixed(node.inputs[1]);
      if (has_weights && is_multiple(node.shape.back(), kRowGroup))
        siblings[{node.inputs[0], node.dtype}].push_back(id);
    }
    for (auto& [key, products] : siblings) {
      if (products.size() > 1) plan_family(std::move(products));
    }
  }

  [[nodiscard]] bool has_work() const { return !families_.empty(); }

  Id rewrite(Builder& b, Node node, Id id) {
    const auto found = members_.find(id);
    if (found == members_.end()) return b.add(std::move(node));
    const auto [family, level, position] = found->second;
    const std::vector<Id>& row = families_[family][level];
    auto merged = merged_.find({family, level});
    if (merged == merged_.end())
      merged = merged_.emplace(std::pair{family, level}, merge(b, node, family, level)).first;
    Expr start;
    for (std::size_t i = 0; i < position; ++i) start = start + graph_[row[i]].shape.back();
    return b.slice_axis(merged->second, node.rank() - 1, start, node.shape.back());
  }

 private:
  struct Member {
    std::size_t family, level, position;
  };

  /// A constant, or a view of one with fixed sizes.
  [[nodiscard]] bool is_fixed(Id id) const {
    const Node& node = graph_[id];
    if (!ir::is_view(node.op)) return node.op == Op::constant;
    return static_sizes(node.shape) && static_sizes(node.exprs) && is_fixed(node.inputs[0]);
  }

  [[nodiscard]] Id before_broadcast(Id id) const { return graph_[id].op == Op::broadcast ? graph_[id].inputs[0] : id; }

  /// The operands of a map of `source`: -1 for that, and otherwise a constant that varies only with the column.
  [[nodiscard]] std::optional<std::vector<Id>> operands_of(Id map, Id source) const {
    std::vector<Id> operands;
    for (const Id input : graph_[map].inputs) {
      const Id row = before_broadcast(input);
      const Shape& shape = graph_[row].shape;
      if (input != source && !(is_fixed(row) && product(shape) == shape.back())) return std::nullopt;
      operands.push_back(input == source ? -1 : row);
    }
    if (ir::is_commutative(graph_[map].fn)) std::ranges::sort(operands);
    return operands;
  }

  /// The one map that reads each of `row`, if those are alike.
  [[nodiscard]] std::optional<std::vector<Id>> next_level(const std::vector<Id>& row) const {
    std::vector<Id> maps;
    std::vector<int> first_types;
    for (const Id source : row) {
      const Id map = readers_[source][0];
      if (readers_[source].size() != 1 || map < 0 || graph_[map].op != Op::map) return std::nullopt;
      const std::optional<std::vector<Id>> operands = operands_of(map, source);
      if (!operands) return std::nullopt;
      std::vector<int> types{static_cast<int>(graph_[map].fn), static_cast<int>(graph_[map].dtype)};
      for (const Id operand : *operands) types.push_back(operand < 0 ? -1 : static_cast<int>(graph_[operand].dtype));
      if (maps.empty()) first_types = types;
      if (types != first_types) return std::nullopt;
      maps.push_back(map);
    }
    return maps;
  }

  /// Such a map could join a separate product's epilogue, but not a merged one's.
  [[nodiscard]] bool feeds_a_map(Id id) const {
    return std::ranges::any_of(readers_[id], [&](Id reader) {
      return reader < 0 || graph_[reader].op == Op::map || (ir::is_view(graph_[reader].op) && feeds_a_map(reader));
    });
  }

  void plan_family(std::vector<Id> products) {
    Family family{std::move(products)};
    while (std::optional<std::vector<Id>> maps = next_level(family.back())) family.push_back(std::move(*maps));
    if (std::ranges::any_of(family.back(), [&](Id id) { return feeds_a_map(id); })) return;
    for (std::size_t level = 0; level < family.size(); ++level) {
      for (std::size_t i = 0; i < family[level].size(); ++i) members_[family[level][i]] = {families_.size(), level, i};
    }
    families_.push_back(std::move(family));
  }

  /// A sibling's constants may come later in the graph than the first sibling does.
  Id copy_fixed(Builder& b, Id id) const {
    Node node = graph_[id];
    for (Id& input : node.inputs) input = copy_fixed(b, input);
    return b.add(std::move(node));
  }

  Id merge(Builder& b, Node first, std::size_t family, std::size_t level) const {
    const std::vector<Id>& row = families_[family][level];
    if (level == 0) {
      std::vector<Id> weights;
      weights.reserve(row.size());
      for (const Id sibling : row) weights.push_back(copy_fixed(b, graph_[sibling].inputs[1]));
      first.inputs[1] = b.concat(weights, 1);
      first.shape.back() = b.shape(first.inputs[1]).back();
      return b.add(std::move(first));
    }
    std::vector<std::vector<Id>> parts(first.inputs.size());
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::vector<Id> operands = operands_of(row[i], families_[family][level - 1][i]).value_or(std::vector<Id>{});
      for (std::size_t j = 0; j < operands.size(); ++j) {
        if (operands[j] < 0) continue;
        const Id constant = copy_fixed(b, operands[j]);
        parts[j].push_back(b.broadcast(b.reshape(constant, {b.shape(constant).back()}), {graph_[row[i]].shape.back()}));
      }
    }
    std::vector<Id> operands;
    operands.reserve(parts.size());
    for (const std::vector<Id>& pieces : parts)
      operands.push_back(pieces.empty() ? merged_.at({family, level - 1}) : b.concat(pieces, 0));
    return b.map(first.fn, operands, first.dtype);
  }

  const ir::Graph& graph_;
  /// -1 stands for an output.
  std::vector<std::vector<Id>> readers_;
  std::vector<Family> families_;
  std::map<Id, Member> members_;
  std::map<std::pair<std::size_t, std::size_t>, Id> merged_;
};

}  // namespace

ir::Graph merge_sibling_products(const ir::Graph& graph) {
  Merger merger(graph);
  if (!merger.has_work()) return graph;
  return ir::rewrite(graph, [&](Builder& b, Node node, Id id) { return merger.rewrite(b, std::move(node), id); });
}

}  // namespace isobit::schedule
