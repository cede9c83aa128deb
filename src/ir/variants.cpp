#include "ir/variants.hpp"

#include <algorithm>

namespace isobit::ir {

bool guards_hold(std::span<const Requirement> requirements, std::span<const std::int64_t> symbols) {
  return std::ranges::all_of(requirements, [&](const Requirement& requirement) {
    return requirement.message != kGuard || requirement.nonnegative.evaluate(symbols) >= 0;
  });
}

bool guards_hold(const Graph& graph, const std::map<std::string, Tensor>& inputs) {
  Ints symbols(graph.symbols.size(), 1);
  for (const Port& port : graph.inputs) {
    const auto given = inputs.find(port.name);
    if (given == inputs.end()) continue;
    const Shape& shape = graph[port.id].shape;
    if (given->second.shape.size() != shape.size()) return true;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (const Atom* symbol = shape[axis].variable()) symbols[symbol->id] = given->second.shape[axis];
    }
  }
  return guards_hold(graph.requirements, symbols);
}

const Graph& variant_for(const Model& model, const std::map<std::string, Tensor>& inputs) {
  for (const Graph* graph : graphs_of(model)) {
    if (guards_hold(*graph, inputs)) return *graph;
  }
  return model.graph;
}

bool fits_among_variants(const Graph& variant, const Graph& first) {
  const auto same_output = [&](const Port& a, const Port& b) {
    return a.name == b.name && variant[a.id].dtype == first[b.id].dtype;
  };
  const auto same_input = [&](const Port& a, const Port& b) {
    return same_output(a, b) && variant[a.id].shape == first[b.id].shape;
  };
  bool fits = std::ranges::equal(visible_inputs(variant), visible_inputs(first), same_input) &&
              std::ranges::equal(variant.outputs, first.outputs, same_output);
  if (visible_inputs(variant).size() != variant.inputs.size()) {
    const Node& seeds = variant[variant.inputs.back().id];
    fits = fits && seeds.dtype == DType::u64 && seeds.rank() == 1;
  }
  return fits;
}

std::span<const Port> visible_inputs(const Graph& graph) {
  const bool has_seeds = !graph.inputs.empty() && graph.inputs.back().name == kSeeds;
  return std::span(graph.inputs).first(graph.inputs.size() - (has_seeds ? 1 : 0));
}

}  // namespace isobit::ir
