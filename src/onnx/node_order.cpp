#include "onnx/node_order.hpp"

#include <numeric>
#include <unordered_map>
#include <unordered_set>

namespace isobit::onnx::proto {
namespace {

Names names_read_by(const Node& node);

void append_outer_names(const Graph& graph, Names& names) {
  std::unordered_set<std::string_view> seen;
  for (const ValueInfo& input : graph.inputs) seen.insert(input.name);
  for (const Tensor& tensor : graph.initializers) seen.insert(tensor.name);
  for (const Node& node : graph.nodes) seen.insert(node.outputs.begin(), node.outputs.end());
  const auto append = [&](std::string_view name) {
    if (seen.insert(name).second) names.push_back(name);
  };
  for (const Node& node : graph.nodes) {
    for (const std::string_view name : names_read_by(node)) append(name);
  }
  for (const ValueInfo& output : graph.outputs) append(output.name);
}

Names names_read_by(const Node& node) {
  Names names = node.inputs;
  for (const Attribute& attribute : node.attributes) {
    if (attribute.graph) append_outer_names(*attribute.graph, names);
  }
  return names;
}

}  // namespace

std::vector<std::size_t> order_from_outputs(const std::vector<Node>& nodes, const Names& outputs) {
  std::unordered_map<std::string_view, std::size_t> producers;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string_view name : nodes[i].outputs) {
      if (!name.empty()) producers.emplace(name, i);
    }
  }
  struct Visit {
    std::size_t node;
    bool is_finished;
  };
  std::vector<Visit> pending;
  const auto push_producers = [&](const Names& names) {
    for (std::size_t i = names.size(); i-- > 0;) {
      if (const auto found = producers.find(names[i]); found != producers.end())
        pending.push_back({found->second, false});
    }
  };
  for (std::size_t i = nodes.size(); i-- > 0;) pending.push_back({i, false});
  push_producers(outputs);
  std::vector<std::size_t> order;
  enum class State : std::uint8_t { unseen, started, finished };
  for (std::vector<State> states(nodes.size()); !pending.empty();) {
    const auto [node, is_finished] = pending.back();
    pending.pop_back();
    if (is_finished) {
      states[node] = State::finished;
      order.push_back(node);
    } else if (states[node] == State::started) {
      order.resize(nodes.size());
      std::iota(order.begin(), order.end(), 0);
      break;
    } else if (states[node] == State::unseen) {
      states[node] = State::started;
      pending.push_back({node, true});
      push_producers(names_read_by(nodes[node]));
    }
  }
  return order;
}

void sort_nodes(std::vector<Node>& nodes) {
  std::vector<Node> sorted;
  sorted.reserve(nodes.size());
  for (const std::size_t position : order_from_outputs(nodes, {})) sorted.push_back(std::move(nodes[position]));
  nodes = std::move(sorted);
}

}  // namespace isobit::onnx::proto
