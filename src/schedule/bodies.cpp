#include "schedule/bodies.hpp"

#include <algorithm>
#include <iterator>
#include <map>

#include "canonical/passes.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/sizes.hpp"

namespace isobit::schedule {
namespace {

using ir::Graph;
using ir::Id;
using ir::Node;
using ir::Op;

/// By the body's symbol, for those that no turn changes.
std::map<int, Bounds> bounds_outside(const Graph& outer, const Node& loop, const Graph& body) {
  const auto& attributes = loop.as<ir::attr::Control>();
  std::map<int, Bounds> known;
  for (std::size_t i = 0; i < loop.inputs.size(); ++i) {
    const Shape& shape = body[body.inputs[i].id].shape;
    const std::size_t output = attributes.stacked + i;
    const Shape& next = output < body.outputs.size() ? body[body.outputs[output].id].shape : shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const Atom* symbol = shape[axis].variable();
      if (symbol == nullptr || next[axis] != shape[axis]) continue;
      const Expr& size = outer[loop.inputs[i]].shape[axis];
      // The body does not run without a turn.
      const std::int64_t least = attributes.is_counted && size == loop.exprs[0] ? 1 : 0;
      const Bounds bounds{std::max({symbol->bounds.low, size.bounds().low, least}),
                          std::min(symbol->bounds.high, size.bounds().high)};
      const bool is_narrower = bounds.low > symbol->bounds.low || bounds.high < symbol->bounds.high;
      if (is_narrower && bounds.low <= bounds.high) known[symbol->id] = bounds;
    }
  }
  return known;
}

/// A body that refuses these sizes stays as it is, so that only a run which takes a turn fails.
Graph narrowed(const Graph& body, const std::map<int, Bounds>& known, const canonical::Evaluator& evaluate) {
  if (known.empty()) return body;
  try {
    Graph graph = canonical::substitute_symbols(body, [&](const Atom& symbol) -> std::optional<Expr> {
      const auto found = known.find(symbol.id);
      return found == known.end() ? std::nullopt : std::optional(Expr::symbol(symbol.id, found->second));
    });
    return evaluate ? canonical::fold_constants(std::move(graph), evaluate) : graph;
  } catch (const Error&) {
    return body;
  }
}

/// Whether `size` is the body's name for the number of turns.
bool is_count(const Expr& size, const Graph& outer, const Node& loop, const Graph& body) {
  for (std::size_t i = 0; i < loop.inputs.size(); ++i) {
    if (!std::ranges::equal(body[body.inputs[i].id].shape, outer[loop.inputs[i]].shape,
                            [&](const Expr& in, const Expr& out) { return in != size || out != loop.exprs[0]; }))
      return true;
  }
  return false;
}

/// A gather's result as a view, if its index steps forwards or backwards with the turn. The arithmetic of another
/// index might wrap, which that of positions does not.
std::optional<ops::Value> row_of_turn(ops::Value data, ops::Value index, const Expr& turn, bool has_row_for_each_turn) {
  if (product(index.shape()) != 1 || data.size(0).bounds().low == 0) return std::nullopt;
  const std::optional<Shape> known = ops::known_integers(index);
  if (!known) return std::nullopt;
  const Expr& row = known->front();
  if (has_row_for_each_turn && (row == turn || row == data.size(0) - 1 - turn))
    return reshape_axes(narrow(data, 0, row, 1), 0, 1, index.shape());
  const bool steps = (row - turn).constant() || (row + turn).constant();
  return steps ? std::optional(take(data, index, 0)) : std::nullopt;
}

}  // namespace

Layout Turns::output_layout(int output, const Shape& shape) const {
  Layout layout = dense_layout(shape, row_major(static_cast<int>(shape.size())));
  if (!stacks(output)) return layout;
  layout.start = number * layout.elements;
  layout.elements = layout.start + layout.elements;
  return layout;
}

std::vector<bool> Turns::varying_nodes(const Graph& graph) const {
  std::vector<bool> varies(graph.nodes.size(), true);
  for (Id id = 0; is_loop && id < graph.size(); ++id) {
    const Node& node = graph[id];
    bool changes = ir::is_on_host(node.op) || (node.op == Op::input && node.as<ir::attr::Position>().index < carried);
    for (const Id input : node.inputs) changes = changes || varies[input];
    for (const Expr& expr : node.exprs)
      expr.for_each_variable([&](const Atom& variable) { changes = changes || variable.id == symbol; });
    varies[id] = changes;
  }
  return varies;
}

Body specialise_body(const Graph& outer, const Node& control, const Graph& body, const canonical::Evaluator& evaluate) {
  const auto& attributes = control.as<ir::attr::Control>();
  if (!attributes.is_loop) return {body, {}};
  Graph graph = narrowed(body, bounds_outside(outer, control, body), evaluate);
  Turns turns{.is_loop = true, .carried = std::ssize(body.outputs) - attributes.stacked};
  if (!attributes.is_counted) return {std::move(graph), turns};

  turns.symbol = static_cast<int>(graph.symbols.size());
  turns.number = Expr::symbol(turns.symbol, {0, std::max<std::int64_t>(control.exprs[0].bounds().high, 2) - 1});
  turns.stacked = attributes.stacked;
  graph.symbols.emplace_back("turn");
  graph.nodes[graph.inputs.back().id] = {.op = Op::sizes, .dtype = DType::i64, .exprs = {turns.number}};
  graph.inputs.pop_back();
  const auto rule = [&](ir::Builder& b, Node node, Id) {
    if (node.op != Op::gather || node.inputs.size() != 2) return b.add(std::move(node));
    const ops::Value data(b, node.inputs[0]);
    const auto row =
        row_of_turn(data, {b, node.inputs[1]}, turns.number, is_count(data.size(0), outer, control, graph));
    return row ? row->id() : b.add(std::move(node));
  };
  return {ir::rewrite(graph, rule), turns};
}

bool is_placed_result(const Graph& graph, Id id) {
  if (graph[id].op != Op::result) return false;
  const Node& step = graph[graph[id].inputs[0]];
  return step.op == Op::plugin || ir::is_counted_loop(step);
}

void move_invariants_first(Plan& plan, const std::vector<bool>& varies) {
  // By buffer: whether a kernel has touched it yet, and whether a varying one writes it.
  std::vector<bool> is_touched(plan.buffers.size());
  std::vector<bool> is_rewritten(plan.buffers.size());
  std::vector<Kernel> invariant;
  std::vector<Kernel> rest;
  bool knows_sizes = true;
  for (std::size_t step = 0; step < varies.size(); ++step) {
    Kernel& kernel = plan.kernels[step];
    knows_sizes = knows_sizes && !finds_sizes(kernel);
    const bool stays = varies[step] || !knows_sizes ||
                       std::ranges::any_of(kernel.buffers, [&](int id) { return static_cast<bool>(is_rewritten[id]); });
    for (const int id : kernel.buffers) {
      if (stays && !is_touched[id] && plan.buffers[id].kind == Buffer::Kind::temporary) is_rewritten[id] = true;
      is_touched[id] = true;
    }
    for (const int store : stores_of(kernel)) {
      if (stays) is_rewritten[kernel.buffers[kernel.program[store].slot]] = true;
    }
    (stays ? rest : invariant).push_back(std::move(kernel));
  }
  plan.invariant_kernels = static_cast<int>(invariant.size());
  plan.kernels = std::move(invariant);
  std::ranges::move(rest, std::back_inserter(plan.kernels));
}

}  // namespace isobit::schedule
