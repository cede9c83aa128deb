#include "canonical/canonical.hpp"

#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "ir/plugin.hpp"

namespace isobit::canonical {
namespace {

/// The steps that do not depend on the precision.
ir::Graph recognise(ir::Graph graph, const Evaluator& evaluate) {
  for (ir::Node& node : graph.nodes)
    rewrite_bodies(node, [&](const ir::Graph& body) { return recognise(body, evaluate); });
  graph = fold_constants(std::move(graph), evaluate, Folding::scalars);
  graph = recognise_patterns(std::move(graph));
  return fold_constants(std::move(graph), evaluate);
}

ir::Graph lower(ir::Graph graph, Precision precision, const Evaluator& evaluate, const Peaks* peaks = nullptr,
                const Calibration* calibration = nullptr) {
  for (ir::Id id = 0; id < graph.size(); ++id) {
    std::size_t position = 0;
    rewrite_bodies(graph.nodes[id], [&](const ir::Graph& body) {
      return lower(body, precision, evaluate, peaks != nullptr ? &peaks->bodies.at(id)[position++] : nullptr,
                   calibration);
    });
  }
  graph = assign_precision(graph, precision, peaks, calibration);
  graph = lower_normalisations(std::move(graph));
  return fold_constants(std::move(graph), evaluate);
}

}  // namespace

void rewrite_bodies(ir::Node& node, const std::function<ir::Graph(const ir::Graph&)>& pass) {
  for (std::shared_ptr<const ir::Graph>& body : node.bodies) body = std::make_shared<const ir::Graph>(pass(*body));
}

ir::Graph canonicalise(ir::Graph graph, Precision precision, const Evaluator& evaluate,
                       const Calibration* calibration) {
  graph = recognise(std::move(graph), evaluate);
  if (calibration == nullptr) return lower(std::move(graph), precision, evaluate);
  // Patterns are single nodes by now, so what they hold in float32 anyway, such as attention's scores, is not measured.
  const Peaks peaks =
      read_peaks(graph, calibration->run(lower(with_peaks_as_output(graph), Precision::model, evaluate)));
  return lower(std::move(graph), precision, evaluate, &peaks, calibration);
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
      symbols[symbol->id] = format("{}#{}[{}]", json_string(port.name), graph[port.id].ints[0], axis);
    }
  }
  for (const ir::Node& node : graph.nodes) {
    std::vector<std::string> operands;
    operands.reserve(node.inputs.size());
    for (const ir::Id input : node.inputs) operands.push_back(hashes[input]);
    if (node.op == ir::Op::map && ir::is_commutative(node.fn)) std::ranges::sort(operands);
    for (const auto& body : node.bodies) operands.push_back(structural_hash(*body, body->outputs.size()).hex());
    for (const double real : node.reals) operands.push_back(std::to_string(std::bit_cast<std::uint64_t>(real)));
    if (node.plugin) operands.push_back(node.plugin->identity.hex());
    if (node.op == ir::Op::input) operands.push_back(json_string(graph.inputs[node.ints[0]].name));
    hashes.push_back(
        hash_text(format("{} {} {} {} {} {} {} {}", name_of(node.op), name_of(node.fn), name_of(node.dtype),
                         to_string(node.shape, symbols), to_string(node.exprs, symbols), to_string(node.ints),
                         node.data_hash.hex(), join(operands)))
            .hex());
    for (const std::int64_t symbol : ir::symbols_defined_by(node)) symbols[symbol] += hashes.back();
  }
  std::string text;
  for (std::size_t i = 0; i < outputs; ++i) text += json_string(graph.outputs[i].name) + hashes[graph.outputs[i].id];
  return hash_text(text);
}

}  // namespace isobit::canonical
