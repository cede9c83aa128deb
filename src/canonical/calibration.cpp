#include "canonical/calibration.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "ir/builder.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Graph;
using ir::Id;
using ir::Node;
using ir::Op;

bool is_measured(const Node& node) {
  return node.dtype == DType::f32 && node.op != Op::constant && !ir::has_results(node.op) && !ir::is_view(node.op);
}

/// Peaks are listed in the order of the nodes, with those of its bodies in the place of a control node.
std::int64_t count_peaks(const Graph& graph) {
  std::int64_t count = 0;
  for (const Node& node : graph.nodes) {
    count += is_measured(node) ? 1 : 0;
    for (const auto& body : node.bodies) count += count_peaks(*body);
  }
  return count;
}

Id zeros(Builder& b, std::int64_t count) { return b.broadcast(b.scalar(DType::f32, 0), {count}); }

Id peak_of(Builder& b, Id x) {
  const Id magnitude = b.map(Fn::abs, {x});
  // Infinities and NaN are the same in 16 bits.
  const Id is_finite = b.map(Fn::less, {magnitude, b.scalar(DType::f32, std::numeric_limits<double>::infinity())});
  Id peak = b.map(Fn::select, {is_finite, magnitude, b.scalar(DType::f32, 0)});
  // One axis at a time leaves many outputs for the threads to share.
  for (int axis = b.rank(x) - 1; axis >= 0; --axis) peak = b.reduce(Fn::max, peak, {axis});
  return b.reshape(peak, {1});
}

/// Where a graph's peaks go in the vector that it returns.
struct Placement {
  std::int64_t before = 0, after = 0;
  /// In a loop the vector is also the last carried value, so that it gathers all turns. This is its place among the
  /// inputs.
  std::optional<std::int64_t> carried{};
};

Graph with_peaks_last(const Graph& graph, Placement placement);

/// Adds a control node with one more result, its bodies' peaks. Returns the node and that result.
std::pair<Id, Id> add_measured_control(Builder& b, Node node) {
  const auto results = std::ssize(node.bodies[0]->outputs);
  const auto& attributes = node.as<ir::attr::Control>();
  const auto carried = attributes.is_loop ? std::optional(results - attributes.stacked) : std::nullopt;
  std::int64_t total = 0;
  for (const auto& body : node.bodies) total += count_peaks(*body);
  std::int64_t before = 0;
  for (std::shared_ptr<const Graph>& body : node.bodies) {
    const std::int64_t own = count_peaks(*body);
    body = std::make_shared<const Graph>(with_peaks_last(*body, {before, total - before - own, carried}));
    before += own;
  }
  if (carried) node.inputs.insert(node.inputs.begin() + *carried, zeros(b, total));
  node.exprs.emplace_back(total);
  const Id control = b.add(std::move(node));
  return {control, b.add({.op = Op::result,
                          .dtype = DType::f32,
                          .shape = {total},
                          .inputs = {control},
                          .attributes = ir::attr::Position{results}})};
}

Graph with_peaks_last(const Graph& graph, Placement placement) {
  Builder b(graph);
  for (const ir::Requirement& requirement : graph.requirements)
    b.require_nonnegative(requirement.nonnegative, requirement.message);
  std::vector<Id> copies(graph.nodes.size());
  std::optional<Id> so_far;
  for (std::int64_t i = 0; i <= std::ssize(graph.inputs); ++i) {
    if (placement.carried == i) so_far = b.input("", DType::f32, {count_peaks(graph)});
    if (i == std::ssize(graph.inputs)) break;
    const auto& [name, id] = graph.inputs[i];
    copies[id] = b.input(name, graph[id].dtype, graph[id].shape);
  }
  std::vector<Id> parts{zeros(b, placement.before)};
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    for (Id& input : node.inputs) input = copies[input];
    b.continue_origin(node);
    if (node.op == Op::control) {
      std::tie(copies[id], parts.emplace_back()) = add_measured_control(b, std::move(node));
    } else if (node.op != Op::input) {
      copies[id] = b.add(std::move(node));
    }
    if (is_measured(graph[id])) parts.push_back(peak_of(b, copies[id]));
  }
  parts.push_back(zeros(b, placement.after));
  const Id peaks = b.concat(parts, 0);
  for (const ir::Port& port : graph.outputs) b.output(port.name, copies[port.id]);
  b.output("", so_far ? b.map(Fn::max, {*so_far, peaks}) : peaks);
  return std::move(b).finish();
}

Peaks read_from(const Graph& graph, std::span<const Tensor> runs, std::int64_t& position) {
  Peaks peaks{.by_node = std::vector<float>(graph.nodes.size()), .bodies = {}};
  for (Id id = 0; id < graph.size(); ++id) {
    for (const auto& body : graph[id].bodies) peaks.bodies[id].push_back(read_from(*body, runs, position));
    if (!is_measured(graph[id])) continue;
    for (const Tensor& run : runs) peaks.by_node[id] = std::max(peaks.by_node[id], run.as<float>()[position]);
    ++position;
  }
  return peaks;
}

}  // namespace

Graph with_peaks_as_output(const Graph& graph) {
  Graph measured = with_peaks_last(graph, {});
  measured.outputs = {measured.outputs.back()};
  return ir::without_dead_nodes(std::move(measured));
}

Peaks read_peaks(const Graph& graph, std::span<const Tensor> runs) {
  std::int64_t position = 0;
  return read_from(graph, runs, position);
}

}  // namespace isobit::canonical
