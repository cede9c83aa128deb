#include "check/region.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "base/thread_pool.hpp"

namespace isobit::check {

using ir::Id;

bool Region::any_computed(const std::function<bool(Id)>& test) const {
  return std::ranges::any_of(nodes, [&](Id id) { return !given.contains(id) && test(id); });
}

bool depends_on_data(const ir::Graph& graph) {
  return std::ranges::any_of(
      graph.nodes, [](const ir::Node& node) { return node.op == ir::Op::measure || node.op == ir::Op::control; });
}

Region region_of(const reference::Interpreter& interpreter, std::vector<Id> targets,
                 const std::function<bool(Id)>& is_given) {
  const ir::Graph& graph = interpreter.graph();
  Region region{.targets = std::move(targets)};
  std::set<Id> found;
  std::set<std::int64_t> symbols;
  std::vector<Id> pending = region.targets;
  const auto need_symbol = [&](const Atom& symbol) {
    if (interpreter.knows(symbol.id) || !symbols.insert(symbol.id).second) return;
    for (Id id = 0; id < graph.size(); ++id) {
      if (std::ranges::count(ir::symbols_defined_by(graph[id]), symbol.id) != 0) return pending.push_back(id);
    }
  };
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    if (!found.insert(id).second) continue;
    const ir::Node& node = graph[id];
    for (const Expr& size : node.shape) size.for_each_variable(need_symbol);
    if (node.op == ir::Op::input || (node.op != ir::Op::measure && is_given(id))) {
      region.given.insert(id);
      continue;
    }
    for (const Expr& size : node.exprs) size.for_each_variable(need_symbol);
    pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
  }
  region.nodes.assign(found.begin(), found.end());
  return region;
}

reference::Arrays evaluate(reference::Interpreter& interpreter, const Region& region,
                           const std::function<reference::Array(Id)>& given, const reference::Interpreter::Step& step) {
  const IeeeMode ieee;
  const ir::Graph& graph = interpreter.graph();
  std::unordered_map<Id, Id> last_use;
  for (const Id id : region.nodes) {
    if (region.given.contains(id)) continue;
    for (const Id input : graph[id].inputs) last_use[input] = id;
  }
  for (const Id id : region.targets) last_use[id] = graph.size();

  interpreter.set_step(step);
  std::unordered_map<Id, reference::Array> values;
  for (const Id id : region.nodes) {
    if (region.given.contains(id)) {
      values[id] = given(id);
      if (values[id].shape == interpreter.shape_of(id)) continue;
      fail("a tensor has the shape {} instead of {}", to_string(values[id].shape), to_string(interpreter.shape_of(id)));
    }
    reference::Arrays operands;
    for (const Id input : graph[id].inputs) operands.push_back(values.at(input));
    values[id] = step(interpreter, id, operands);
    values[id].dtype = graph[id].dtype;
    for (const Id input : graph[id].inputs) {
      if (last_use[input] == id) values.erase(input);
    }
  }
  interpreter.set_step({});
  reference::Arrays results;
  for (const Id id : region.targets) results.push_back(reference::dense(values.at(id)));
  return results;
}

}  // namespace isobit::check
