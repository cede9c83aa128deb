#include "schedule/scatters.hpp"

#include <algorithm>
#include <map>

#include "schedule/operands.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;

/// The row that each update reaches, among those of the indexed axes; or the number of rows if it is dropped.
Id targets_of(Builder& b, std::span<const Id> indices, std::span<const Expr> sizes) {
  const auto number = [&](const Expr& value) { return b.sizes({value}, {}); };
  Id row = number(0), inside = b.integer(DType::boolean, 1);
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    const Id size = number(sizes[axis]), given = indices[axis];
    const Id index = b.map(Fn::select, {b.map(Fn::less, {given, number(0)}), b.map(Fn::add, {given, size}), given});
    const Id fits = b.map(Fn::bit_and, {b.map(Fn::less_equal, {number(0), index}), b.map(Fn::less, {index, size})});
    inside = axis == 0 ? fits : b.map(Fn::bit_and, {inside, fits});
    row = axis == 0 ? index : b.map(Fn::add, {b.map(Fn::mul, {row, size}), index});
  }
  return b.map(Fn::select, {inside, row, number(product(sizes))});
}

/// A sort takes one pass for each byte of its keys.
DType narrowest_for(const Expr& largest) {
  const std::int64_t high = largest.bounds().high;
  return high <= 0xff ? DType::u8 : high <= 0xffff ? DType::u16 : high <= 0xffffffff ? DType::u32 : DType::i64;
}

Id sorted_scatter(Builder& b, const ir::Node& node) {
  const std::span indices = std::span(node.inputs).subspan(2);
  const std::span indexed = std::span(node.shape).first(indices.size());
  const Expr rows = product(indexed), length = product(std::span(node.shape).subspan(indices.size()));
  const Expr count = product(b.shape(indices[0]));
  Id targets = b.reshape(targets_of(b, indices, indexed), {count});
  Id updates = b.reshape(node.inputs[1], {count, length});
  if (count.bounds().high > 1) {
    const Id keys = b.cast(targets, narrowest_for(rows));
    const Id order = b.sort(keys, false);
    targets = b.cast(b.gather(keys, {order}), DType::i64);
    updates = b.gather(updates, {order});
  }
  return b.reshape(b.scatter(b.reshape(node.inputs[0], {rows, length}), {targets}, updates, node.fn), node.shape);
}

/// Of the targets that reach one row, all but the last become `dropped`.
Id without_repeated(Builder& b, Id targets, Id dropped) {
  constexpr std::int64_t kMostCompared = 4096;
  const Shape shape = b.shape(targets);
  const Expr count = product(shape);
  if (count.bounds().high <= 1) return targets;
  targets = b.reshape(targets, {count});
  Id is_repeated = -1;
  if (count.bounds().high <= kMostCompared) {
    const Id is_later = b.map(Fn::less, {b.reshape(b.iota(count), {count, 1}), b.iota(count)});
    const Id is_equal = b.map(Fn::equal, {b.reshape(targets, {count, 1}), targets});
    is_repeated = b.reshape(b.reduce(Fn::max, b.map(Fn::bit_and, {is_later, is_equal}), {1}), {count});
  } else {
    const Id order = b.sort(targets, false), sorted = b.gather(targets, {order});
    is_repeated = b.gather(b.map(Fn::equal, {sorted, b.pad(sorted, {-1}, {1}, dropped)}), {b.sort(order, false)});
  }
  return b.reshape(b.map(Fn::select, {is_repeated, dropped, targets}), shape);
}

/// The update of a scatter whose data shows a row-major tensor with these strides. A row is the elements that lie
/// together after the last index.
Id as_update(Builder& b, const ir::Node& node, const Shape& strides, std::int64_t output, const Traits& traits) {
  const auto number = [&](const Expr& value) { return b.sizes({value}, {}); };
  const std::span indices = std::span(node.inputs).subspan(2);
  const std::span indexed = std::span(node.shape).first(indices.size());
  std::size_t outer = node.shape.size();
  Expr length = 1;
  while (outer > indices.size() && (strides[outer - 1] == length || node.shape[outer - 1] == 1))
    length = length * node.shape[--outer];
  const Id base = ir::base_of(b, node.inputs[0]);
  const Expr rows = floordiv(product(b.shape(base)), length);

  const Id dropped = number(product(indexed));
  Id targets = targets_of(b, indices, indexed);
  if (traits.indexed_stores) targets = without_repeated(b, targets, dropped);
  Id is_kept = b.map(Fn::less, {targets, dropped});
  Id row = number(0);
  const auto step = [&](Id index, std::size_t axis) {
    row = b.map(Fn::fma, {index, number(floordiv(strides[axis], length)), row});
  };
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    const Id index = indices[axis], wrapped = b.map(Fn::add, {index, number(indexed[axis])});
    step(b.map(Fn::select, {b.map(Fn::less, {index, number(0)}), wrapped, index}), axis);
  }
  for (std::size_t axis = indices.size(); axis < outer; ++axis) {
    Shape longer = b.shape(row), single = b.shape(is_kept);
    longer.emplace_back(1);
    single.emplace_back(1);
    row = b.reshape(row, longer);
    is_kept = b.reshape(is_kept, single);
    step(b.iota(node.shape[axis]), axis);
  }
  row = b.map(Fn::select, {is_kept, row, number(rows)});
  Shape shape = b.shape(row);
  shape.push_back(length);
  const Id update = b.update(b.reshape(base, {rows, length}), row, b.reshape(node.inputs[1], shape), output);
  return ir::replay_views(b, node.inputs[0], base, b.reshape(update, b.shape(base)));
}

class UpdateFinder {
 public:
  struct Update {
    Shape strides;
    std::int64_t output;
  };

  explicit UpdateFinder(const ir::Graph& graph) : graph_(graph), readers_(graph.nodes.size()) {
    for (const ir::Port& port : graph.outputs) ++readers_[port.id];
    for (const ir::Node& node : graph.nodes) {
      for (const Id input : node.inputs) ++readers_[input];
    }
  }

  /// By scatter; none unless the whole way from the input to the output can stay in the input's memory.
  [[nodiscard]] std::map<Id, Update> follow(StatePair pair) const {
    const Id input = graph_.inputs[pair.input].id, output = graph_.outputs[pair.output].id;
    if (graph_[output].shape != graph_[input].shape) return {};
    std::map<Id, Update> updates;
    std::vector<Id> way;
    for (Id id = output; id != input; id = graph_[id].inputs[0]) {
      const ir::Node& node = graph_[id];
      const bool overwrites = node.op == ir::Op::scatter && node.fn == Fn::cast;
      if (!overwrites && node.op != ir::Op::reshape && node.op != ir::Op::permute) return {};
      if (overwrites) updates.emplace(id, Update{{}, updates.empty() ? static_cast<std::int64_t>(pair.output) : -1});
      if (!updates.empty() && readers_[node.inputs[0]] != 1) return {};
      way.push_back(id);
    }
    // Where an element of a tensor on the way lies in the input.
    const auto offset_from = [&](std::size_t first) {
      Index index = index_variables(graph_[way[first]].shape);
      for (const Id id : std::span(way).subspan(first)) {
        if (ir::is_view(graph_[id].op)) index = source_index(graph_[id], graph_[graph_[id].inputs[0]].shape, index);
      }
      return flatten(index, graph_[input].shape);
    };
    const Shape& shape = graph_[input].shape;
    if (way.empty() || offset_from(0) != flatten(index_variables(shape), shape)) return {};
    for (std::size_t i = 0; i < way.size(); ++i) {
      const auto update = updates.find(way[i]);
      if (update == updates.end()) continue;
      const Expr offset = offset_from(i);
      for (int axis = 0; axis < graph_[way[i]].rank(); ++axis) {
        const std::optional<Expr> stride = uniform_stride(offset, axis);
        if (!stride) return {};
        update->second.strides.push_back(*stride);
      }
    }
    return updates;
  }

 private:
  const ir::Graph& graph_;
  std::vector<int> readers_;
};

}  // namespace

ir::Graph with_updates_in_place(ir::Graph graph, std::span<const StatePair> state, const Traits& traits) {
  std::map<Id, UpdateFinder::Update> updates;
  const UpdateFinder finder(graph);
  for (const StatePair pair : state) updates.merge(finder.follow(pair));
  return ir::rewrite(std::move(graph), [&](Builder& b, ir::Node node, Id old) {
    const auto found = updates.find(old);
    if (found == updates.end()) return b.add(std::move(node));
    return as_update(b, node, found->second.strides, found->second.output, traits);
  });
}

ir::Graph with_sorted_scatters(ir::Graph graph) {
  if (std::ranges::count(graph.nodes, ir::Op::scatter, &ir::Node::op) == 0) return graph;
  return ir::rewrite(std::move(graph), [](Builder& b, ir::Node node, Id) {
    return node.op == ir::Op::scatter ? sorted_scatter(b, node) : b.add(std::move(node));
  });
}

}  // namespace isobit::schedule
