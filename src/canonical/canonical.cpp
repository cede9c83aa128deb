#include "canonical/canonical.hpp"

#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "canonical/quantiser.hpp"
#include "ir/idle_views.hpp"
#include "ir/plugin.hpp"

namespace isobit::canonical {
namespace {

using ir::Graph;
using ir::in_bodies_too;

ir::Rewrite folding(const Evaluator& evaluate, Folding what) {
  return in_bodies_too([&evaluate, what](Graph graph) { return fold_constants(std::move(graph), evaluate, what); });
}

Graph with_orders(Graph graph) { return record_orders(std::move(graph), ir::numerics_of(ir::kNumericsVersion)); }

/// The steps that do not depend on the precision.
Graph recognise(Graph graph, const Evaluator& evaluate, const Dump& dump) {
  const auto quantised = [&](Graph g) { return recognise_quantised(std::move(g), evaluate); };
  const auto patterns = [&](Graph g) { return recognise_patterns(std::move(g), evaluate); };
  return ir::run_passes(std::move(graph),
                        {
                            {"fold_scalars", folding(evaluate, Folding::scalars)},
                            {"patterns", in_bodies_too(patterns)},
                            {"quantised", in_bodies_too(quantised)},
                            {"orders", in_bodies_too(with_orders)},
                            {"fold_weights", folding(evaluate, Folding::weights)},
                        },
                        dump);
}

/// Removes the copies with which a front end marks the edges of the branches and loops that it inlines, and the
/// idle views with which it marks an operator that does nothing.
Graph without_edges(Graph graph) {
  const auto is_edge = [](const auto& nodes, const ir::Node& node) {
    return node.op == ir::Op::copy || ir::is_idle_view(nodes, node);
  };
  if (std::ranges::none_of(graph.nodes, [&](const ir::Node& node) { return is_edge(graph, node); })) return graph;
  return ir::rewrite(std::move(graph), [&](ir::Builder& b, ir::Node node, ir::Id) {
    return is_edge(b, node) ? node.inputs[0] : b.add(std::move(node));
  });
}

Graph lower(Graph graph, const ir::Rewrite& assign_types, const Evaluator& evaluate, const Dump& dump) {
  return ir::run_passes(std::move(graph),
                        {
                            {"precision", assign_types},
                            {"edges", in_bodies_too(without_edges)},
                            {"normalisations", in_bodies_too(lower_normalisations)},
                            {"fold_constants", folding(evaluate, Folding::everything)},
                        },
                        dump);
}

/// A name as fingerprints spell it. Stored engines keep their fingerprints, so this must never change.
std::string hashed_name(std::string_view name) {
  std::string quoted = "\"";
  for (const char c : valid_utf8(name)) {
    const bool is_escaped = c == '"' || c == '\\' || static_cast<unsigned char>(c) < 0x20;
    quoted += is_escaped ? format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  }
  return quoted + '"';
}

}  // namespace

Graph canonicalise(Graph graph, const Types& types, const Evaluator& evaluate, const Calibration* calibration,
                   const Dump& dump) {
  if (dump.is_enabled()) dump.write("model.txt", to_string(graph));
  graph = recognise(std::move(graph), evaluate, dump);
  SampleRunner run;
  if (calibration != nullptr) {
    run = [&](Graph measuring, std::size_t most) {
      const auto keep_types = [](const Graph& g) { return assign_precision(g, Precision::model); };
      return calibration->run(lower(std::move(measuring), keep_types, evaluate, {}), most);
    };
  }
  if (types.quantize != Quantize::none) {
    const auto quantize = [&](const Graph& g) { return with_orders(quantise(g, types, evaluate, run)); };
    graph = ir::run_passes(std::move(graph),
                           {{"quantize", quantize}, {"fold_codes", folding(evaluate, Folding::weights)}}, dump);
  }
  const Precision precision = types.precision;
  std::optional<Peaks> peaks;
  // Patterns are single nodes by now, so what they hold in float32 anyway, such as attention's scores, is not measured.
  if (run && narrows_floats(precision)) peaks = read_peaks(graph, run(with_peaks_as_output(graph), SIZE_MAX));
  const auto assign_types = [&](const Graph& g) {
    return assign_precision(g, precision, peaks ? &*peaks : nullptr, calibration);
  };
  return lower(std::move(graph), assign_types, evaluate, dump);
}

Hash structural_hash(const ir::Graph& graph, std::size_t outputs) {
  std::vector<std::string> hashes;
  std::vector<std::string> symbols(graph.symbols.size());
  for (std::size_t id = 0; id < symbols.size(); ++id) symbols[id] = format("s{}", id);
  // An output may use the size of an input whose elements it does not read.
  std::vector<bool> named(symbols.size());
  for (const ir::Port& port : graph.inputs) {
    for (int axis = 0; axis < graph[port.id].rank(); ++axis) {
      const Atom* symbol = graph[port.id].shape[axis].variable();
      if (symbol == nullptr || named[symbol->id]) continue;
      named[symbol->id] = true;
      symbols[symbol->id] =
          format("{}#{}[{}]", hashed_name(port.name), graph[port.id].as<ir::attr::Position>().index, axis);
    }
  }
  for (const ir::Node& node : graph.nodes) {
    std::vector<std::string> operands;
    operands.reserve(node.inputs.size());
    for (const ir::Id input : node.inputs) operands.push_back(hashes[input]);
    if (node.op == ir::Op::map && ir::is_commutative(node.fn)) std::ranges::sort(operands);
    for (const auto& body : node.bodies) operands.push_back(structural_hash(*body, body->outputs.size()).hex());
    const ir::FlatAttributes attributes = ir::flatten(node.attributes);
    for (const auto& [name, value] : attributes.named) operands.push_back(format("{}={}", name, value));
    for (const double real : attributes.reals) operands.push_back(std::to_string(std::bit_cast<std::uint64_t>(real)));
    if (node.plugin) operands.push_back(node.plugin->identity.hex());
    if (node.op == ir::Op::input)
      operands.push_back(hashed_name(graph.inputs[node.as<ir::attr::Position>().index].name));
    hashes.push_back(
        hash_text(format("{} {} {} {} {} {} {} {}", name_of(node.op), name_of(node.fn), name_of(node.dtype),
                         to_string(node.shape, symbols), to_string(node.exprs, symbols), to_string(attributes.ints),
                         node.data_hash.hex(), join(operands)))
            .hex());
    for (const std::int64_t symbol : ir::symbols_defined_by(node)) symbols[symbol] += hashes.back();
  }
  std::string text;
  for (std::size_t i = 0; i < outputs; ++i) text += hashed_name(graph.outputs[i].name) + hashes[graph.outputs[i].id];
  return hash_text(text);
}

}  // namespace isobit::canonical
