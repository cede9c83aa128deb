#include "schedule/siblings.hpp"

#include <algorithm>
#include <map>

#include "ir/builder.hpp"
#include "schedule/indexing.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Id;
using ir::Node;
using ir::Op;

constexpr std::int64_t kVector = 8;

/// The products, then each map or permutation that all of them apply: one node per sibling at every level.
struct Level {
  std::vector<Id> nodes;
  int column_axis;
};
using Family = std::vector<Level>;

/// Operands of a sibling's map: the node of the level before, and the bias of a product that has none.
constexpr Id kSource = -1, kNoBias = -2;

class Merger {
 public:
  explicit Merger(const ir::Graph& graph) : graph_(graph), readers_(graph.nodes.size()), copies_(graph.nodes.size()) {
    std::map<std::pair<Id, Ints>, std::vector<Id>> siblings;
    for (const ir::Port& port : graph.outputs) readers_[port.id].push_back(-1);
    for (Id id = 0; id < graph.size(); ++id) {
      const Node& node = graph[id];
      for (const Id input : node.inputs) readers_[input].push_back(id);
      const bool is_matmul = node.op == Op::matmul && graph[node.inputs[1]].rank() == 2;
      if (!(is_matmul || (node.op == Op::conv && node.as<ir::attr::Conv>().groups == 1)) ||
          !std::all_of(node.inputs.begin() + 1, node.inputs.end(), [&](Id input) { return is_fixed(input); }))
        continue;
      const bool is_ragged = !is_multiple(node.shape.back(), kVector);
      if (is_ragged && node.shape.back().bounds().low > kVector) siblings[{-1 - id, {}}].push_back(id);
      if (is_matmul && !is_ragged) siblings[{node.inputs[0], form_of(node)}].push_back(id);
    }
    for (auto& [key, products] : siblings) {
      if (products.size() > 1 || key.first < 0) plan_family(std::move(products));
    }
  }

  [[nodiscard]] bool has_work() const { return !families_.empty(); }

  Id rewrite(Builder& b, Node node, Id id) { return copies_[id] = replacement(b, std::move(node), id); }

 private:
  struct Member {
    std::size_t family, level, position;
  };

  Id replacement(Builder& b, Node node, Id id) {
    const auto found = members_.find(id);
    if (found == members_.end()) return b.add(std::move(node));
    const auto [family, level, position] = found->second;
    const auto& [row, axis] = families_[family][level];
    auto merged = merged_.find({family, level});
    if (merged == merged_.end())
      merged = merged_.emplace(std::pair{family, level}, merge(b, node, family, level)).first;
    Expr start;
    for (std::size_t i = 0; i < position; ++i) start = start + graph_[row[i]].shape[axis];
    return b.slice_axis(merged->second, axis, start, node.shape[axis]);
  }

  /// What matmuls must have in common to be one.
  [[nodiscard]] Ints form_of(const Node& matmul) const {
    Ints form{static_cast<int>(matmul.dtype), static_cast<int>(ir::sum_order_of(matmul).summation)};
    for (const Id input : std::span(matmul.inputs).subspan(1)) form.push_back(graph_[input].shape[0].bounds().high);
    return form;
  }

  /// A constant, or a view of one with fixed sizes.
  [[nodiscard]] bool is_fixed(Id id) const {
    const Node& node = graph_[id];
    if (!ir::is_view(node.op)) return node.op == Op::constant;
    return static_sizes(node.shape) && static_sizes(node.exprs) && is_fixed(node.inputs[0]);
  }

  [[nodiscard]] Id before_broadcast(Id id) const { return graph_[id].op == Op::broadcast ? graph_[id].inputs[0] : id; }

  /// Whether an operand of a map is the same for all columns, as the scale of a row is.
  [[nodiscard]] bool is_shared(Id operand, int axis) const { return graph_[operand].shape[axis] == 1; }

  /// The operands of a map of `source`: kSource for that, and otherwise a shared one, or a constant that varies only
  /// with the column.
  [[nodiscard]] std::optional<std::vector<Id>> operands_of(Id map, Id source, int axis, bool are_quantised) const {
    std::vector<Id> operands;
    for (const Id input : graph_[map].inputs) {
      const Id row = before_broadcast(input);
      const Shape& shape = graph_[row].shape;
      const bool suits = is_shared(row, axis) ? are_quantised : is_fixed(row) && product(shape) == shape[axis];
      if (input != source && !suits) return std::nullopt;
      operands.push_back(input == source ? kSource : row);
    }
    if (ir::is_commutative(graph_[map].fn)) std::ranges::sort(operands);
    return operands;
  }

  /// Whether `cast` only rounds a product, where its sibling `sum` adds a bias first. Adding -0 changes no number.
  [[nodiscard]] bool lacks_bias(Id cast, Id sum) const {
    const auto is_product = [&](Id id) { return graph_[id].op == Op::matmul && graph_[id].dtype == DType::f32; };
    const auto is_bias = [&](Id id) {
      return is_fixed(before_broadcast(id)) && !is_shared(before_broadcast(id), graph_[id].rank() - 1);
    };
    return graph_[cast].is(ir::Fn::cast) && is_product(graph_[cast].inputs[0]) && graph_[sum].is(ir::Fn::add) &&
           graph_[cast].dtype == graph_[sum].dtype && std::ranges::any_of(graph_[sum].inputs, is_bias);
  }

  /// The node of a level whose operation stands for all.
  [[nodiscard]] Id model_of(const std::vector<Id>& row) const {
    const auto found = std::ranges::find_if(row, [&](Id id) { return !graph_[id].is(ir::Fn::cast); });
    return found == row.end() ? row[0] : *found;
  }

  /// The one node that reads each node of `level`, if those are alike.
  [[nodiscard]] std::optional<Level> next_level(const Level& level, bool are_quantised) const {
    Level next{{}, level.column_axis};
    for (const Id source : level.nodes) {
      if (readers_[source].size() != 1 || readers_[source][0] < 0) return std::nullopt;
      next.nodes.push_back(readers_[source][0]);
    }
    const Id model = model_of(next.nodes);
    Ints first_traits;
    for (const Id source : level.nodes) {
      const Id id = readers_[source][0];
      if (lacks_bias(id, model)) continue;
      const Node& reader = graph_[id];
      Ints traits = ir::flatten(reader.attributes).ints;
      traits.insert(traits.end(),
                    {static_cast<int>(reader.op), static_cast<int>(reader.fn), static_cast<int>(reader.dtype)});
      if (reader.op == Op::permute) {
        next.column_axis = static_cast<int>(ir::inverse_order(reader.as<ir::attr::Permute>().order)[level.column_axis]);
      } else {
        const auto operands =
            reader.op == Op::map ? operands_of(id, source, level.column_axis, are_quantised) : std::nullopt;
        if (!operands) return std::nullopt;
        for (const Id operand : *operands) {
          const bool must_be_same = operand < 0 || is_shared(operand, level.column_axis);
          traits.push_back(must_be_same ? operand : -2 - static_cast<int>(graph_[operand].dtype));
        }
      }
      if (first_traits.empty()) first_traits = traits;
      if (traits != first_traits) return std::nullopt;
    }
    return next;
  }

  /// Such a map could join a separate product's epilogue, but not a merged one's. That saves nothing if the product
  /// must be stored anyway, as it must for the slices of a rotary embedding, and for a norm.
  [[nodiscard]] bool feeds_a_map(Id id) const {
    if (std::ranges::any_of(readers_[id], [&](Id reader) { return reader >= 0 && graph_[reader].op == Op::slice; }) ||
        is_normalised(id))
      return false;
    return std::ranges::any_of(readers_[id], [&](Id reader) {
      return reader < 0 || graph_[reader].op == Op::map || (ir::is_view(graph_[reader].op) && feeds_a_map(reader));
    });
  }

  /// Whether a reduction reads `id`, perhaps after maps of it alone, such as a cast and a square.
  [[nodiscard]] bool is_normalised(Id id, int maps = 2) const {
    return std::ranges::any_of(readers_[id], [&](Id reader) {
      if (reader < 0) return false;
      const Node& node = graph_[reader];
      const bool is_unary = node.op == Op::map && std::ranges::count(node.inputs, id) == std::ssize(node.inputs);
      return node.op == Op::reduce || (is_unary && maps > 0 && is_normalised(reader, maps - 1));
    });
  }

  void plan_family(std::vector<Id> products) {
    const int last = graph_[products[0]].rank() - 1;
    const bool are_quantised = is_quantised(graph_[graph_[products[0]].inputs[0]].dtype);
    Family family{{std::move(products), last}};
    while (std::optional<Level> next = next_level(family.back(), are_quantised)) family.push_back(std::move(*next));
    if (std::ranges::any_of(family.back().nodes, [&](Id id) { return feeds_a_map(id); })) return;
    for (std::size_t level = 0; level < family.size(); ++level) {
      for (std::size_t i = 0; i < family[level].nodes.size(); ++i)
        members_[family[level].nodes[i]] = {families_.size(), level, i};
    }
    families_.push_back(std::move(family));
  }

  /// A sibling's constants may come later in the graph than the first sibling does.
  Id copy_fixed(Builder& b, Id id) const {
    Node node = graph_[id];
    for (Id& input : node.inputs) input = copy_fixed(b, input);
    return b.add(std::move(node));
  }

  /// Joins constants along `axis`, and fills up the last vector with zeros.
  static Id joined(Builder& b, const std::vector<Id>& parts, int axis) {
    const Id whole = b.concat(parts, axis);
    Shape after(b.rank(whole), 0);
    after[axis] = mod(-b.shape(whole)[axis], kVector);
    return b.pad(whole, Shape(after.size(), 0), after, b.scalar(b.dtype(whole), 0));
  }

  Id merge(Builder& b, Node first, std::size_t family, std::size_t level) const {
    const auto& [row, axis] = families_[family][level];
    if (level == 0) {
      const int weight_axis = first.op == Op::conv ? 0 : 1;
      for (std::size_t input = 1; input < first.inputs.size(); ++input) {
        std::vector<Id> weights;
        weights.reserve(row.size());
        for (const Id sibling : row) weights.push_back(copy_fixed(b, graph_[sibling].inputs[input]));
        first.inputs[input] = joined(b, weights, weight_axis);
      }
      first.shape.back() = b.shape(first.inputs[1])[weight_axis];
      return b.add(std::move(first));
    }
    const Id source = merged_.at({family, level - 1});
    if (first.op == Op::permute) return b.permute(source, first.as<ir::attr::Permute>().order);
    const Id model = model_of(row);
    const auto operands_at = [&](std::size_t i) {
      if (lacks_bias(row[i], model)) return std::vector{kSource, kNoBias};
      return operands_of(row[i], families_[family][level - 1].nodes[i], axis, true).value_or(std::vector<Id>{});
    };
    const std::vector<Id> model_operands = operands_at(std::ranges::find(row, model) - row.begin());
    std::vector<std::vector<Id>> parts(model_operands.size());
    std::vector<Id> merged(parts.size(), source);
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::vector<Id> operands = operands_at(i);
      Shape columns(first.rank(), 1);
      columns[axis] = graph_[row[i]].shape[axis];
      for (std::size_t j = 0; j < operands.size(); ++j) {
        if (operands[j] == kSource) continue;
        if (operands[j] == kNoBias) {
          parts[j].push_back(b.broadcast(b.scalar(graph_[model_operands[j]].dtype, -0.0), columns));
        } else if (is_shared(operands[j], axis)) {
          merged[j] = copies_[operands[j]];
        } else {
          parts[j].push_back(b.broadcast(copy_fixed(b, operands[j]), columns));
        }
      }
    }
    for (std::size_t j = 0; j < parts.size(); ++j) {
      if (parts[j].empty()) continue;
      const Id base = ir::base_of(b, parts[j][0]);
      const bool is_one_number = product(b.shape(base)) == 1 &&
                                 std::ranges::all_of(parts[j], [&](Id piece) { return ir::base_of(b, piece) == base; });
      merged[j] = is_one_number ? b.reshape(base, {}) : joined(b, parts[j], axis);
    }
    return b.map(graph_[model].fn, merged, first.dtype);
  }

  const ir::Graph& graph_;
  /// -1 stands for an output.
  std::vector<std::vector<Id>> readers_;
  std::vector<Id> copies_;
  std::vector<Family> families_;
  std::map<Id, Member> members_;
  std::map<std::pair<std::size_t, std::size_t>, Id> merged_;
};

}  // namespace

ir::Graph merge_sibling_products(ir::Graph graph) {
  Merger merger(graph);
  if (!merger.has_work()) return graph;
  return ir::rewrite(graph, [&](Builder& b, Node node, Id id) { return merger.rewrite(b, std::move(node), id); });
}

}  // namespace isobit::schedule
