#include "schedule/unread_rows.hpp"

#include <algorithm>

#include "ir/broadcasting.hpp"
#include "ir/builder.hpp"
#include "ir/idle_views.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;

constexpr std::int64_t kWhole = -1;

/// A range along one axis of a tensor.
struct Part {
  std::int64_t axis = kWhole;
  Expr start{}, size{};

  bool operator==(const Part&) const = default;
};

/// What a slice reads. One that keeps most of an axis would gain less than its strides cost.
Part part_read_by(const Node& slice, const Shape& source) {
  for (int axis = 0; axis < slice.rank(); ++axis) {
    const Bounds size = slice.shape[axis].bounds();
    if (slice.as<ir::attr::Slice>().steps[axis] == 1 && size.low > 0 && size.high <= source[axis].bounds().high / 4)
      return {axis, slice.exprs[axis], slice.shape[axis]};
  }
  return {};
}

std::optional<Ints> axis_before_reshape(const Shape& from, const Shape& to, std::size_t axis) {
  for (const ir::AxisRun& run : ir::matching_runs(from, to)) {
    if (axis >= run.to_end) continue;
    if (product(std::span(to).subspan(run.to_begin, run.to_end - run.to_begin)) != to[axis]) break;
    for (std::size_t source = run.from_begin; source < run.from_end; ++source) {
      if (from[source] == to[axis]) return Ints{static_cast<std::int64_t>(source)};
    }
    break;
  }
  return std::nullopt;
}

/// For each input, the axis whose positions match the node's along `axis`, or kWhole. Nothing if the node mixes them.
std::optional<Ints> matching_axes(const ir::Graph& graph, const Node& node, std::int64_t axis) {
  if (node.inputs.empty()) return std::nullopt;
  const Shape& source = graph[node.inputs[0]].shape;
  Ints axes(node.inputs.size(), axis);
  switch (node.op) {
    case Op::map: return axes;
    case Op::permute: return Ints{node.as<ir::attr::Permute>().order[axis]};
    case Op::reshape: return axis_before_reshape(source, node.shape, axis);
    case Op::broadcast:
      if (source[axis] == 1) return Ints{kWhole};
      break;
    case Op::slice:
      if (node.as<ir::attr::Slice>().steps[axis] != 1) return std::nullopt;
      break;
    case Op::concat:
      if (axis == node.as<ir::attr::Concat>().axis) return std::nullopt;
      break;
    case Op::reduce: break;
    case Op::matmul:
      if (axis == node.rank() - 1) return std::nullopt;
      if (axis == node.rank() - 2 || graph[node.inputs[1]].rank() == 2) std::fill(axes.begin() + 1, axes.end(), kWhole);
      break;
    case Op::attention:
      if (axis != node.rank() - 2) return std::nullopt;
      for (std::size_t i = 1; i < axes.size(); ++i) {
        if (i < 3 || graph[node.inputs[i]].shape[axis] == 1) axes[i] = kWhole;
      }
      break;
    default: return std::nullopt;
  }
  return source[axis] == node.shape[axis] ? std::optional(axes) : std::nullopt;
}

/// A node of which only a part is computed, if `axes` is not empty.
struct Cut {
  Part part;
  Ints axes;
};

/// By symbol, the node that finds its value during a run, or -1.
std::vector<Id> symbol_definitions(const ir::Graph& graph) {
  std::vector<Id> definitions(graph.symbols.size(), -1);
  for (Id id = 0; id < graph.size(); ++id) {
    for (const std::int64_t symbol : ir::symbols_defined_by(graph[id])) definitions[symbol] = id;
  }
  return definitions;
}

bool is_known_before(const Part& part, Id id, std::span<const Id> definitions) {
  bool known = true;
  for (const Expr& expr : {part.start, part.size})
    expr.for_each_variable([&](const Atom& symbol) { known = known && definitions[symbol.id] < id; });
  return known;
}

std::vector<Cut> find_cuts(const ir::Graph& graph) {
  const std::vector<Id> definitions = symbol_definitions(graph);
  std::vector<std::optional<Part>> read(graph.nodes.size());
  const auto note = [&](Id id, const Part& part) { read[id] = read[id].value_or(part) == part ? part : Part{}; };
  for (const ir::Port& port : graph.outputs) note(port.id, {});
  std::vector<Cut> cuts(graph.nodes.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    Cut& cut = cuts[id];
    cut.part = read[id].value_or(Part{});
    if (cut.part.axis != kWhole && is_known_before(cut.part, id, definitions))
      cut.axes = matching_axes(graph, node, cut.part.axis).value_or(Ints{});
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      Part part;
      if (!cut.axes.empty() && cut.axes[i] != kWhole) part = {cut.axes[i], cut.part.start, cut.part.size};
      if (cut.axes.empty() && node.op == Op::slice) part = part_read_by(node, graph[node.inputs[0]].shape);
      note(node.inputs[i], part);
    }
  }
  // Before the first product a view does as well.
  for (Id id = 0; id < graph.size(); ++id) {
    const auto is_cut = [&](Id input) { return !cuts[input].axes.empty(); };
    if (!ir::multiplies(graph[id].op) && std::ranges::none_of(graph[id].inputs, is_cut)) cuts[id].axes.clear();
  }
  return cuts;
}

}  // namespace

ir::Graph without_unread_rows(ir::Graph graph) {
  const std::vector<Cut> cuts = find_cuts(graph);
  if (std::ranges::all_of(cuts, [](const Cut& cut) { return cut.axes.empty(); })) return graph;
  return ir::rewrite(graph, [&](ir::Builder& b, Node node, Id id) {
    const auto& [part, axes] = cuts[id];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Cut& source = cuts[graph[id].inputs[i]];
      if (axes.empty() && !source.axes.empty()) node.exprs[source.part.axis] = 0;
      if (!axes.empty() && source.axes.empty() && axes[i] != kWhole)
        node.inputs[i] = b.slice_axis(node.inputs[i], static_cast<int>(axes[i]), part.start, part.size);
    }
    if (!axes.empty()) node.shape[part.axis] = part.size;
    return ir::is_idle_view(b, node) ? node.inputs[0] : b.add(std::move(node));
  });
}

}  // namespace isobit::schedule
