// The builder's bookkeeping. The primitives' constructors are in primitives.cpp.
#include "ir/builder.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "ir/check.hpp"
#include "ir/idle_views.hpp"
#include "ir/plugin.hpp"

namespace isobit::ir {
namespace {

Hash plugin_of(const Node& node) { return node.plugin ? node.plugin->identity : Hash(); }

std::uint64_t hash_of(const Node& node) {
  std::uint64_t hash = mix(mix(static_cast<std::uint64_t>(node.op), static_cast<std::uint64_t>(node.fn)),
                           node.data_hash.low ^ plugin_of(node).low);
  for (const Id input : node.inputs) hash = mix(hash, input);
  for (const std::int64_t value : flatten(node.attributes).ints) hash = mix(hash, value);
  for (const Expr& size : node.shape) hash = mix(hash, size.hash());
  for (const Expr& size : node.exprs) hash = mix(hash, size.hash());
  return hash;
}

bool same_value(const Node& a, const Node& b) {
  return a.op == b.op && a.dtype == b.dtype && a.fn == b.fn && a.inputs == b.inputs && a.shape == b.shape &&
         a.exprs == b.exprs && a.data_hash == b.data_hash && a.bodies == b.bodies && plugin_of(a) == plugin_of(b) &&
         a.keep_fp32 == b.keep_fp32 && flatten(a.attributes) == flatten(b.attributes);
}

}  // namespace

Builder::Builder(const Graph& source) {
  graph_.symbols = source.symbols;
  graph_.origins = source.origins;
}

void Builder::begin_origin(Origin origin, bool keep_fp32) {
  origin_ = static_cast<int>(graph_.origins.size());
  keep_fp32_ = keep_fp32;
  graph_.origins.push_back(std::move(origin));
}

void Builder::continue_origin(const Node& node) {
  origin_ = node.origin;
  keep_fp32_ = node.keep_fp32;
}

Expr Builder::new_symbol(std::string name, Bounds bounds) {
  graph_.symbols.push_back(std::move(name));
  return Expr::symbol(static_cast<int>(graph_.symbols.size()) - 1, bounds);
}

void Builder::require(Requirement requirement) {
  if (requirement.nonnegative.is_nonnegative()) return;
  if (requirement.nonnegative.bounds().high < 0) throw Rejection(requirement.message);
  if (required_.insert(isobit::to_string(requirement.nonnegative)).second)
    graph_.requirements.push_back(std::move(requirement));
}

void Builder::require_nonnegative(const Expr& value, const std::string& message) {
  if (value.is_nonnegative()) return;
  if (value.bounds().high < 0) throw Rejection(message);
  if (origin_ < 0) return require({value, message});
  const Origin& origin = graph_.origins[origin_];
  require({value, format("node '{}' ({}): {}", origin.name, origin.type, message)});
}

void Builder::require_equal(const Expr& a, const Expr& b, const std::string& message) {
  require_nonnegative(a - b, message);
  require_nonnegative(b - a, message);
}

Id Builder::input(std::string name, DType dtype, Shape shape) {
  for (const Expr& size : shape)
    invariant(size.constant() || size.variable() != nullptr, "an input's size is a formula");
  const auto position = static_cast<std::int64_t>(graph_.inputs.size());
  const Id id =
      add({.op = Op::input, .dtype = dtype, .shape = std::move(shape), .attributes = attr::Position{position}});
  graph_.inputs.push_back({std::move(name), id});
  return id;
}

void Builder::output(std::string name, Id id) { graph_.outputs.push_back({std::move(name), id}); }

Graph Builder::finish() && {
  graph_.nodes.assign(std::make_move_iterator(nodes_.begin()), std::make_move_iterator(nodes_.end()));
  return without_dead_nodes(std::move(graph_));
}

Graph Builder::extract(const std::vector<Id>& ids) const {
  std::map<Id, Id> renumbered;
  for (std::vector<Id> pending = ids; !pending.empty();) {
    const Id id = pending.back();
    pending.pop_back();
    if (renumbered.emplace(id, 0).second)
      pending.insert(pending.end(), nodes_[id].inputs.begin(), nodes_[id].inputs.end());
  }
  Graph part;
  part.symbols = graph_.symbols;
  for (auto& [id, new_id] : renumbered) {
    new_id = part.size();
    Node& node = part.nodes.emplace_back(nodes_[id]);
    node.origin = -1;
    for (Id& input : node.inputs) input = renumbered.at(input);
    if (node.op != Op::input) continue;
    part.inputs.push_back({graph_.inputs[node.as<attr::Position>().index].name, new_id});
    node.as<attr::Position>().index = static_cast<std::int64_t>(part.inputs.size()) - 1;
  }
  for (const Id id : ids) part.outputs.push_back({"", renumbered.at(id)});
  return part;
}

std::optional<Id> Builder::simplified_view(const Node& node) {
  if (!is_view(node.op) && node.op != Op::pad && node.op != Op::concat && !node.is(Fn::cast)) return std::nullopt;
  const Id x = node.inputs[0];
  const Node& source = nodes_[x];
  const bool same_shape = node.shape == source.shape;
  switch (node.op) {
    case Op::map:
      if (node.dtype == source.dtype) return x;
      break;
    case Op::reshape:
      if (source.op == Op::reshape) return reshape(source.inputs[0], node.shape);
      break;
    case Op::permute:
      if (std::ranges::is_sorted(node.as<attr::Permute>().order) && same_shape) return x;
      if (source.op == Op::permute) {
        Ints order;
        for (const std::int64_t axis : node.as<attr::Permute>().order)
          order.push_back(source.as<attr::Permute>().order[axis]);
        return permute(source.inputs[0], order);
      }
      break;
    case Op::broadcast:
      if (same_shape) return x;
      if (source.op == Op::broadcast) return broadcast(source.inputs[0], node.shape);
      break;
    case Op::concat:
      if (same_shape && node.inputs.size() == 1) return x;
      break;
    default: break;
  }
  return std::nullopt;
}

Id Builder::add(Node node) {
  std::vector<const Node*> inputs;
  inputs.reserve(node.inputs.size());
  for (const Id input : node.inputs) {
    invariant(input >= 0 && input < size(), "a node comes before its input");
    inputs.push_back(&nodes_[input]);
  }
  check_node(node, inputs, graph_.symbols, [this](const Expr& value, const std::function<std::string()>& message) {
    if (!value.is_nonnegative()) require_nonnegative(value, message());
  });
  if (const std::optional<Id> simpler = simplified_view(node)) return *simpler;
  node.origin = origin_;
  // Each result of a plugin is one node, whichever of two equal calls it comes from.
  node.keep_fp32 = keep_fp32_ && !node.inputs.empty() && !is_view(node.op) &&
                   !(node.op == Op::result && inputs[0]->op == Op::plugin);
  if (node.op == Op::map && is_commutative(node.fn)) std::ranges::sort(node.inputs);

  return find_or_append(std::move(node));
}

Id Builder::find_or_append(Node node) {
  constexpr Id kFree = -1;
  const auto probe = [this](std::uint64_t hash, const Node* wanted) -> std::pair<std::uint64_t, Id>& {
    for (std::uint64_t position = hash;; ++position) {
      auto& slot = by_hash_[position & (by_hash_.size() - 1)];
      if (slot.second == kFree || (wanted != nullptr && slot.first == hash && same_value(nodes_[slot.second], *wanted)))
        return slot;
    }
  };
  if (by_hash_.size() <= 2 * nodes_.size()) {
    for (const auto& entry :
         std::exchange(by_hash_, decltype(by_hash_)(std::max<std::size_t>(4 * by_hash_.size(), 64), {0, kFree}))) {
      if (entry.second != kFree) probe(entry.first, nullptr) = entry;
    }
  }
  const std::uint64_t hash = hash_of(node);
  auto& slot = probe(hash, &node);
  if (slot.second == kFree) {
    kPrimitiveLimit.check(size() + 1);
    slot = {hash, size()};
    nodes_.push_back(std::move(node));
  }
  return slot.second;
}

Graph rewrite(Graph graph, const std::function<Id(Builder&, Node, Id)>& rule,
              const std::function<Expr(const Expr&)>& resize) {
  Builder builder(graph);
  for (const Requirement& requirement : graph.requirements) {
    builder.require({resize ? resize(requirement.nonnegative) : requirement.nonnegative, requirement.message});
  }
  std::vector<Id> replaced(graph.nodes.size());
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = std::move(graph.nodes[id]);
    for (Id& input : node.inputs) input = replaced[input];
    if (resize) {
      for (Expr& size : node.shape) size = resize(size);
      for (Expr& size : node.exprs) size = resize(size);
    }
    builder.continue_origin(node);
    if (resize && is_idle_view(builder, node)) {
      replaced[id] = node.inputs[0];
      continue;
    }
    replaced[id] = node.op == Op::input ? builder.add(std::move(node)) : rule(builder, std::move(node), id);
  }
  for (const Port& port : graph.inputs) builder.graph_.inputs.push_back({port.name, replaced[port.id]});
  for (const Port& port : graph.outputs) builder.output(port.name, replaced[port.id]);
  return std::move(builder).finish();
}

std::optional<double> uniform_value(const Builder& builder, Id id) {
  const Node& node = builder[base_of(builder, id)];
  if (node.op != Op::constant || node.data.elements() != 1) return std::nullopt;
  return real_at(node.data, 0);
}

Id replay_views(Builder& builder, Id id, Id base, Id replacement) {
  if (id == base) return replacement;
  Node view = builder[id];
  view.inputs[0] = replay_views(builder, view.inputs[0], base, replacement);
  view.dtype = builder.dtype(replacement);
  return builder.add(std::move(view));
}

Ints moved_axis(int rank, int from, int to) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return order;
}

Ints inverse_order(const Ints& order) {
  Ints inverse(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<std::int64_t>(i);
  return inverse;
}

}  // namespace isobit::ir
