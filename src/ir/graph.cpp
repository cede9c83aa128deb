#include "ir/graph.hpp"

#include <array>

#include "base/text.hpp"
#include "ir/plugin.hpp"

namespace isobit::ir {

std::string_view name_of(Fn fn) {
#define ISOBIT_NAME(name) #name,
  static constexpr std::array<std::string_view, kFnCount> kNames{ISOBIT_ALL_FUNCTIONS(ISOBIT_NAME)};
#undef ISOBIT_NAME
  return kNames.at(static_cast<std::size_t>(fn));
}

Ints symbols_defined_by(const Node& node) {
  if (node.op == Op::measure) return {node.as<attr::Measure>().symbol};
  if (node.op == Op::control) return node.as<attr::Control>().symbols;
  return {};
}

Graph without_dead_nodes(Graph graph) {
  std::vector<bool> live(graph.nodes.size());
  std::vector<bool> used_symbols(graph.symbols.size());
  const auto use = [&](const Expr& size) {
    size.for_each_variable([&](const Atom& symbol) { used_symbols.at(symbol.id) = true; });
  };
  for (const Port& port : graph.inputs) live[port.id] = true;
  for (const Port& port : graph.outputs) live[port.id] = true;
  for (const Requirement& requirement : graph.requirements) use(requirement.nonnegative);
  for (Id id = graph.size() - 1; id >= 0; --id) {
    for (const std::int64_t symbol : symbols_defined_by(graph[id])) live[id] = live[id] || used_symbols.at(symbol);
    if (!live[id]) continue;
    for (const Id input : graph[id].inputs) live[input] = true;
    for (const Expr& size : graph[id].shape) use(size);
    for (const Expr& size : graph[id].exprs) use(size);
  }

  std::vector<Id> renumbered(graph.nodes.size());
  std::vector<Node> kept;
  for (Id id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    renumbered[id] = static_cast<Id>(kept.size());
    for (Id& input : kept.emplace_back(std::move(graph.nodes[id])).inputs) input = renumbered[input];
  }
  graph.nodes = std::move(kept);
  for (Port& port : graph.inputs) port.id = renumbered[port.id];
  for (Port& port : graph.outputs) port.id = renumbered[port.id];
  return graph;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    text += format("%{} = {}", id, node.op == Op::map ? name_of(node.fn) : name_of(node.op));
    if (node.op != Op::map && node.fn != Fn::cast) text += format(".{}", name_of(node.fn));
    if (node.plugin) text += " " + node.plugin->name;
    for (const Id input : node.inputs) text += format(" %{}", input);
    text += to_string(node.attributes);
    if (!node.exprs.empty()) text += " " + isobit::to_string(node.exprs, graph.symbols);
    if (node.op == Op::constant && node.data.elements() == 1) text += format(" {}", real_at(node.data, 0));
    text += format(" : {} {}\n", name_of(node.dtype), isobit::to_string(node.shape, graph.symbols));
    for (const std::shared_ptr<const Graph>& body : node.bodies) text += "{\n" + to_string(*body) + "}\n";
  }
  for (const Port& port : graph.outputs) text += format("{} = %{}\n", port.name, port.id);
  return text;
}

Shape result_shape(const Node& node, std::int64_t position) {
  const auto rank = [&](std::int64_t result) -> std::int64_t {
    if (node.op == Op::plugin) return node.plugin->ranks[result];
    const Graph& body = *node.bodies[0];
    return body[body.outputs[result].id].rank() + (result < node.as<attr::Control>().stacked ? 1 : 0);
  };
  auto first = node.exprs.begin() + (is_counted_loop(node) ? 1 : 0);
  for (std::int64_t i = 0; i < position; ++i) first += rank(i);
  return {first, first + rank(position)};
}

bool fits_attention(const Expr& head_size) {
  const std::int64_t size = head_size.constant().value_or(0);
  return size >= 1 && size <= 512;
}

ConvGeometry geometry_of(const Node& conv) {
  const auto& attributes = conv.as<attr::Conv>();
  return {attributes.strides, attributes.dilations, conv.exprs, attributes.groups};
}

const SumOrder& sum_order_of(const Node& product) {
  return product.op == Op::conv ? product.as<attr::Conv>().order : product.as<attr::Matmul>().order;
}

SumOrder& sum_order_of(Node& product) {
  return product.op == Op::conv ? product.as<attr::Conv>().order : product.as<attr::Matmul>().order;
}

}  // namespace isobit::ir
