#include <algorithm>
#include <map>

#include "base/limits.hpp"
#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Graph;
using ir::Id;
using ir::Node;
using ir::Op;

template <class Nodes>
bool is_map_of_broadcasts(const Nodes& nodes, const Node& node) {
  return node.op == Op::map &&
         std::ranges::all_of(node.inputs, [&](Id input) { return nodes[input].op == Op::broadcast; });
}

/// Whether a map of broadcasts takes a tensor's mean from it.
bool centres(const Builder& b, const Node& node) {
  if (!node.is(ir::Fn::sub)) return false;
  const Node& mean = b[b[node.inputs[1]].inputs[0]];
  return mean.is(ir::Fn::div) && b[mean.inputs[0]].op == Op::reduce && b[mean.inputs[0]].inputs[0] == node.inputs[0];
}

/// A map of broadcasts is a broadcast of a smaller map. But a layer norm must stay whole, to be recognised even if
/// its operand is broadcast only because sizes are open.
Id hoist_broadcasts(Builder& b, Node node, Id /*old*/) {
  if (!is_map_of_broadcasts(b, node) || centres(b, node)) return b.add(std::move(node));
  std::vector<Id> sources;
  sources.reserve(node.inputs.size());
  for (const Id input : node.inputs) sources.push_back(b[input].inputs[0]);
  return b.broadcast(b.map(node.fn, sources, node.dtype), node.shape);
}

bool is_before_precision(Folding folding) { return folding == Folding::scalars || folding == Folding::weights; }

bool can_fold(const Graph& graph, const Node& node, Folding folding) {
  if (node.op == Op::input || node.op == Op::measure || ir::has_results(node.op)) return false;
  if (!static_sizes(node.shape) || !static_sizes(node.exprs)) return false;
  if (node.op == Op::constant || ir::is_view(node.op)) return true;
  // Its bits depend on the arithmetic, which the CPU may not be able to emulate.
  if (ir::multiplies(node.op)) {
    const DType operands = graph[node.inputs[0]].dtype;
    if (is_half(operands) || operands == kFloat8) return false;
  }
  // Until then, a copy is the edge of an inlined body.
  if (node.op == Op::copy && is_before_precision(folding)) return false;
  // A constant is dense, so it cannot stand for padded rows.
  if (node.op == Op::copy && node.as<ir::attr::Copy>().row_alignment != 1) return false;
  return folding != Folding::scalars || product(node.shape) == 1;
}

/// Whether a map of constants is far larger than they are.
bool expands(const Graph& graph, const Node& node) {
  constexpr std::int64_t kSmall = 1 << 16;
  const auto elements = [](const Node& tensor) { return product(tensor.shape).bounds().high; };
  std::int64_t read = 0;
  for (const Id input : node.inputs) read += elements(graph[ir::base_of(graph, input)]);
  return node.op == Op::map && elements(node) > std::max(kSmall, 2 * read);
}

/// By node, whether it is a float that Folding::weights leaves alone.
std::vector<bool> may_follow_sizes(const Graph& graph) {
  std::vector<bool> follows;
  follows.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const auto passes_on = [&](Id input) {
      const DType dtype = graph[input].dtype;
      // Narrower integers are quantised weights.
      return follows[input] || dtype == DType::boolean || (is_integer(dtype) && size_of(dtype) >= 4);
    };
    follows.push_back(is_float(node.dtype) && (node.op == Op::slice || std::ranges::any_of(node.inputs, passes_on)));
  }
  return follows;
}

/// Marks what attention computes as it goes: the maps and views that lead to a bias.
std::vector<bool> parts_of_biases(const Graph& graph) {
  std::vector<bool> marked(graph.nodes.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool passes = marked[id] && (node.op == Op::map || node.op == Op::pad || ir::is_view(node.op));
    if (!passes && node.op != Op::attention) continue;
    for (const Id input : std::span(node.inputs).subspan(passes ? 0 : 3)) marked[input] = true;
  }
  return marked;
}

/// The computed constants that the rest of the graph reads, directly or through views.
std::vector<Id> frontier(const Graph& graph, Folding folding) {
  std::vector<bool> constant;
  constant.reserve(graph.nodes.size());
  const std::vector<bool> in_bias = parts_of_biases(graph);
  for (const Node& node : graph.nodes) {
    // A mask that positions define would take the square of the length. And once all else that reads the positions is
    // folded, kernels compute them faster than they would load them.
    const bool is_computed_by_attention =
        in_bias[constant.size()] && (expands(graph, node) || (folding == Folding::compact && node.op == Op::iota));
    constant.push_back(can_fold(graph, node, folding) && !is_computed_by_attention &&
                       std::ranges::all_of(node.inputs, [&](Id input) { return static_cast<bool>(constant[input]); }));
  }
  std::vector<bool> read(graph.nodes.size());
  std::vector<bool> read_by_maps_only(graph.nodes.size(), true);
  for (const ir::Port& port : graph.outputs) read[port.id] = true;
  const std::vector<bool> deferred =
      is_before_precision(folding) ? may_follow_sizes(graph) : std::vector<bool>(graph.nodes.size());
  std::vector<Id> ids;
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool is_view = ir::is_view(node.op);
    const auto stays = [&] {
      return is_view || deferred[id] || (folding == Folding::compact && read_by_maps_only[id] && expands(graph, node));
    };
    if (!constant[id] || (read[id] && stays())) {
      for (const Id input : node.inputs) {
        read[input] = true;
        if (is_view ? !read_by_maps_only[id] : node.op != Op::map) read_by_maps_only[input] = false;
      }
    } else if (read[id] && graph[id].op != Op::constant) {
      ids.push_back(id);
    }
  }
  return ids;
}

/// A few bytes of a model can describe a constant that takes hours and all memory. Work on stored weights is free.
void check_computed_constants(const Graph& constants) {
  constexpr double kWidestGrowth = 8;  // from int8 to float64
  const auto bytes_of = [](const Node& node) {
    auto bytes = static_cast<double>(size_of(node.dtype));
    for (const Expr& size : node.shape) bytes *= static_cast<double>(size.constant().value_or(1));
    return bytes;
  };
  double stored = 0;
  double largest = 0;
  for (const Node& node : constants.nodes) {
    if (node.op == Op::constant) stored += bytes_of(node);
    largest = std::max(largest, bytes_of(node));
  }
  double results = 0;
  for (const ir::Port& port : constants.outputs) results += bytes_of(constants[port.id]);
  kComputedConstantLimit.check(std::max(largest, results) - kWidestGrowth * stored);
}

/// The values of the measured symbols that are known by now.
std::map<int, std::int64_t> constant_measures(const Graph& graph, const Evaluator& evaluate) {
  Graph part;
  std::vector<const Node*> measures;
  for (const Node& node : graph.nodes) {
    if (node.op != Op::measure) continue;
    Id source = node.inputs[0];
    while (ir::is_view(graph[source].op) && can_fold(graph, graph[source], Folding::everything))
      source = graph[source].inputs[0];
    if (graph[source].op != Op::constant) continue;
    measures.push_back(&node);
    part.outputs.push_back({"", node.inputs[0]});
  }
  std::map<int, std::int64_t> known;
  if (measures.empty()) return known;
  part.nodes = graph.nodes;
  part.symbols = graph.symbols;
  part.origins = graph.origins;
  const std::vector<Tensor> values = evaluate(ir::without_dead_nodes(std::move(part)));
  for (std::size_t i = 0; i < measures.size(); ++i) {
    const std::int64_t value = integer_at(values[i], 0);
    const Node& measure = *measures[i];
    if (value < measure.exprs[0].bounds().low || value > measure.exprs[1].bounds().high) {
      fail("the size '{}' is {}, which is out of range. Check the model's constants and input shapes.",
           graph.symbols[measure.as<ir::attr::Measure>().symbol], value);
    }
    known[static_cast<int>(measure.as<ir::attr::Measure>().symbol)] = value;
  }
  return known;
}

std::vector<int> count_readers(const Graph& graph) {
  std::vector<int> readers(graph.nodes.size());
  for (const ir::Port& port : graph.outputs) ++readers[port.id];
  for (const Node& node : graph.nodes) {
    for (const Id input : node.inputs) ++readers[input];
  }
  return readers;
}

/// A graph of just what `ids` depend on, which must be no input, with them as its outputs.
Graph upstream_of(const Graph& graph, std::span<const Id> ids) {
  std::map<Id, Id> renumbered;
  for (std::vector<Id> pending(ids.begin(), ids.end()); !pending.empty();) {
    const Id id = pending.back();
    pending.pop_back();
    if (renumbered.emplace(id, 0).second)
      pending.insert(pending.end(), graph[id].inputs.begin(), graph[id].inputs.end());
  }
  Graph part{.symbols = graph.symbols, .origins = graph.origins};
  for (auto& [id, new_id] : renumbered) {
    new_id = part.size();
    for (Id& input : part.nodes.emplace_back(graph[id]).inputs) input = renumbered.at(input);
  }
  for (const Id id : ids) part.outputs.push_back({"", renumbered.at(id)});
  return part;
}

/// The nodes that thereby lose their last reader lose their elements too.
void replace_by_constant(Graph& graph, Id id, const Tensor& value, std::vector<int>& readers) {
  Node& node = graph.nodes[id];
  std::vector<Id> unread = std::move(node.inputs);
  node = {.op = Op::constant,
          .dtype = node.dtype,
          .shape = node.shape,
          .data = value,
          .data_hash = value.memory == Memory::host ? hash_bytes(value.data, value.bytes())
                                                    : Hash{.low = reinterpret_cast<std::uintptr_t>(value.data)}};
  while (!unread.empty()) {
    const Id source = unread.back();
    unread.pop_back();
    if (--readers[source] != 0) continue;
    graph.nodes[source].data = {};
    unread.insert(unread.end(), graph[source].inputs.begin(), graph[source].inputs.end());
  }
}

}  // namespace

Graph fold_in_place(Graph graph, const Evaluator& evaluate, Folding folding) {
  // A few weights at a time, and their sources are freed at once, so that a model is never in memory twice.
  constexpr std::size_t kBatchBytes = 8 << 20;
  std::vector<Id> ids = frontier(graph, folding);
  if (ids.empty()) return graph;
  check_computed_constants(upstream_of(graph, ids));
  std::ranges::reverse(ids);
  std::vector<int> readers = count_readers(graph);
  for (std::span<const Id> rest = ids; !rest.empty();) {
    std::size_t count = 0;
    for (std::size_t bytes = 0; count < rest.size() && bytes < kBatchBytes; ++count) {
      const Node& node = graph[rest[count]];
      bytes += Tensor{.dtype = node.dtype, .shape = isobit::evaluate(node.shape, {})}.bytes();
    }
    const std::vector<Tensor> values = evaluate(lower_normalisations(upstream_of(graph, rest.first(count))));
    for (std::size_t i = 0; i < count; ++i) replace_by_constant(graph, rest[i], values[i], readers);
    rest = rest.subspan(count);
  }
  return ir::without_dead_nodes(std::move(graph));
}

Graph substitute_symbols(Graph graph, const std::function<std::optional<Expr>(const Atom&)>& value) {
  const std::vector<ir::Origin> origins = graph.origins;
  const auto rule = [&](Builder& b, const Node& node, Id) {
    try {
      if (node.op == Op::sizes) return b.sizes(node.exprs, isobit::evaluate(node.shape, {}));
      return b.add(node);
    } catch (const Error& error) {
      if (node.origin < 0) throw;
      fail("node '{}' ({}): {}", origins[node.origin].name, origins[node.origin].type, error.what());
    }
  };
  return ir::rewrite(std::move(graph), rule, [&](const Expr& size) { return size.substitute(value); });
}

Graph fold_constants(Graph graph, const Evaluator& evaluate, Folding folding) {
  for (;;) {
    const auto maps_broadcasts = [&](const Node& node) { return is_map_of_broadcasts(graph, node); };
    if (std::ranges::any_of(graph.nodes, maps_broadcasts)) graph = ir::rewrite(std::move(graph), hoist_broadcasts);
    // Building again merges the constants that turn out equal.
    if (!frontier(graph, folding).empty())
      graph = ir::rewrite(fold_in_place(std::move(graph), evaluate, folding), hoist_broadcasts);
    const std::map<int, std::int64_t> known = constant_measures(graph, evaluate);
    if (known.empty()) return graph;
    graph = substitute_symbols(std::move(graph), [&](const Atom& symbol) -> std::optional<Expr> {
      if (const auto found = known.find(symbol.id); found != known.end()) return found->second;
      return std::nullopt;
    });
  }
}

}  // namespace isobit::canonical
