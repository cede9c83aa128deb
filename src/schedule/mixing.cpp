#include "schedule/mixing.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "canonical/passes.hpp"
#include "ir/variants.hpp"
#include "schedule/positions.hpp"

namespace isobit::schedule {
namespace {

using ir::Graph;
using ir::Id;
using ir::Node;
using ir::Op;
using ir::Port;
namespace attr = ir::attr;
using Verdict = Mixing::Verdict;

struct Flow {
  Mixing mixing{};
  /// The axis whose size is a multiple of the batch's.
  std::optional<int> axis{};
  /// Position p of that axis belongs to sample p / run % batch. Empty if every sample has the same values.
  std::optional<Expr> run{};
};

void worsen(Mixing& mixing, const Mixing& other) {
  if (other.verdict > mixing.verdict) mixing = other;
}

std::optional<Expr> exact_quotient(const Expr& a, const Expr& b) {
  if (a == b) return Expr(1);
  if (b == Expr(0)) return std::nullopt;
  const Expr quotient = floordiv(a, b);
  return quotient * b == a ? std::optional(quotient) : std::nullopt;
}

class Tracer {
 public:
  Tracer(const Graph& graph, Expr batch) : graph_(graph), builder_(graph), batch_(std::move(batch)) {}

  Mixing run() && {
    for (const Node& node : graph_.nodes) {
      Node copy = node;
      for (Id& input : copy.inputs) input = copies_[input];
      copies_.push_back(builder_.add(std::move(copy)));
      flows_.push_back(follow(node));
      for (const std::int64_t symbol : symbols_defined_by(node)) of_symbol_[symbol] = flows_.back().mixing;
    }
    Mixing mixing;
    for (const Port& output : graph_.outputs) {
      const Flow& flow = flows_[output.id];
      worsen(mixing, flow.mixing);
      if (flow.axis != 0 || graph_[output.id].shape[0] != batch_ || flow.run.value_or(1) != Expr(1))
        worsen(mixing, {Verdict::undecided, graph_[output.id].origin});
    }
    return mixing;
  }

 private:
  [[nodiscard]] Expr with_batch(const Expr& size, const Expr& value) const {
    return size.substitute(
        [&](const Atom& atom) { return atom.id == batch_.variable()->id ? std::optional(value) : std::nullopt; });
  }
  [[nodiscard]] bool uses_batch(const Expr& size) const { return size != with_batch(size, 1); }
  [[nodiscard]] Expr elements_after(const Shape& shape, int axis) const {
    return product(std::span(shape).subspan(axis + 1));
  }

  /// As formula_at, but also of the products by which TorchScript flattens several indices into one.
  [[nodiscard]] std::optional<Expr> place_at(Id id, const Index& index, int depth = 8) const {
    const Node& node = builder_[id];
    if (const std::optional<Expr> formula = formula_at(builder_, id, index); formula || depth == 0) return formula;
    if (ir::is_view(node.op))
      return place_at(node.inputs[0], source_index(node, builder_.shape(node.inputs[0]), index), depth - 1);
    if (node.dtype != DType::i64 || !(node.is(ir::Fn::add) || node.is(ir::Fn::mul))) return std::nullopt;
    const std::optional<Expr> x = place_at(node.inputs[0], index, depth - 1);
    const std::optional<Expr> y = place_at(node.inputs[1], index, depth - 1);
    if (!x || !y) return std::nullopt;
    return node.is(ir::Fn::add) ? *x + *y : *x * *y;
  }

  /// Whether a gather takes each of the samples of its result from that sample's own part of the data.
  [[nodiscard]] bool finds_own_samples(const Node& gather) const {
    const Flow& data = flows_[gather.inputs[0]];
    if (!data.axis || *data.axis + 1 >= std::ssize(gather.inputs)) return false;
    const Id indices = gather.inputs[*data.axis + 1];
    const Shape& shape = graph_[indices].shape;
    const auto axis = static_cast<int>(std::ranges::find(shape, batch_) - shape.begin());
    if (axis == std::ssize(shape)) return false;
    const Index index = index_variables(shape);
    const std::optional<Expr> place = place_at(copies_[indices], index);
    const Expr run = with_batch(graph_[gather.inputs[0]].shape[*data.axis], 1);
    if (!place || data.run.value_or(run) != run) return false;
    const Expr within = *place - index[axis] * run;
    return !within.uses_index(axis) && !uses_batch(within) && is_inside(within, run);
  }

  /// What happens to samples that lie along `axis` of the operand at `position`.
  [[nodiscard]] Verdict effect_on(const Node& node, std::size_t position, int axis) const {
    const Node& operand = graph_[node.inputs[position]];
    const int from_end = operand.rank() - axis;
    const auto mixed_if = [](bool condition) { return condition ? Verdict::mixed : Verdict::apart; };
    const auto undecided_if = [](bool condition) { return condition ? Verdict::undecided : Verdict::apart; };
    const auto is_moved = [&] { return node.exprs[axis] != Expr(0) || node.shape[axis] != operand.shape[axis]; };
    switch (node.op) {
      case Op::map:
      case Op::reshape:
      case Op::permute:
      case Op::broadcast:
      case Op::copy: return Verdict::apart;
      case Op::slice: return undecided_if(is_moved() || node.as<attr::Slice>().steps[axis] != 1);
      case Op::pad: return undecided_if(is_moved());
      case Op::window: return undecided_if(node.as<attr::Window>().axis == axis);
      case Op::concat: return undecided_if(node.as<attr::Concat>().axis == axis);
      case Op::gather: return undecided_if(position == 0 && axis < std::ssize(node.inputs) - 1);
      case Op::reduce: return mixed_if(std::ranges::count(node.as<attr::Reduce>().axes, axis) != 0);
      case Op::scan:
      case Op::sort: return mixed_if(from_end == 1);
      case Op::fft: return mixed_if(from_end <= 2);
      case Op::matmul: return position > 1 ? Verdict::undecided : mixed_if(from_end == (position == 0 ? 1 : 2));
      case Op::conv: return position > 0 ? Verdict::undecided : mixed_if(axis != 0);
      case Op::attention: return mixed_if(from_end <= (position == 1 || position == 2 ? 2 : 1));
      default: return Verdict::undecided;
    }
  }

  /// A reshape keeps the distance between samples in memory. Nothing if they no longer tile the new axis.
  [[nodiscard]] std::optional<Expr> run_after_reshape(const Node& node, int axis, int from, const Expr& run) const {
    const Expr distance = run * elements_after(graph_[node.inputs[0]].shape, from);
    const std::optional<Expr> found = exact_quotient(distance, elements_after(node.shape, axis));
    return found && exact_quotient(with_batch(node.shape[axis], 1), *found) ? found : std::nullopt;
  }

  [[nodiscard]] Flow follow(const Node& node) const {
    Flow flow;
    const auto judge = [&](Verdict verdict) { worsen(flow.mixing, {verdict, node.origin}); };
    const bool finds_own = node.op == Op::gather && finds_own_samples(node);
    const auto is_own_place = [&](std::size_t position) {
      return finds_own && flows_[node.inputs[0]].axis == static_cast<int>(position) - 1;
    };
    if (finds_own) flow.run = 1;
    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      if (!is_own_place(position)) worsen(flow.mixing, flows_[node.inputs[position]].mixing);
    }
    for (const std::vector<Expr>* sizes : {&node.shape, &node.exprs}) {
      for (const Expr& size : *sizes) {
        size.for_each_variable([&](const Atom& atom) {
          if (const auto found = of_symbol_.find(atom.id); found != of_symbol_.end())
            worsen(flow.mixing, found->second);
        });
      }
    }

    int axes = 0;
    bool is_irregular = false;
    for (int axis = 0; axis < node.rank(); ++axis) {
      const Expr& size = node.shape[axis];
      if (!uses_batch(size)) continue;
      if (size == batch_ * with_batch(size, 1)) {
        ++axes;
        flow.axis = axis;
      } else {
        is_irregular = true;
      }
    }
    const bool numbers_samples = node.op == Op::iota && flow.axis;
    if (is_irregular || axes > 1 || numbers_samples ||
        std::ranges::any_of(node.exprs, [&](const Expr& size) { return uses_batch(size); }))
      judge(Verdict::undecided);
    if (node.op == Op::input) {
      if (graph_.inputs[node.as<attr::Position>().index].name == ir::kSeeds) judge(Verdict::mixed);
      flow.run = 1;
    }

    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      const Flow& operand = flows_[node.inputs[position]];
      if (!operand.axis || (finds_own && position == 0) || is_own_place(position)) continue;
      judge(effect_on(node, position, *operand.axis));
      if (!flow.axis) {
        const bool is_opaque = is_irregular || is_on_host(node.op) || has_results(node.op) || is_view(node.op);
        judge(is_opaque || node.op == Op::gather ? Verdict::undecided : Verdict::mixed);
      } else if (operand.run) {
        const std::optional<Expr> run =
            node.op == Op::reshape ? run_after_reshape(node, *flow.axis, *operand.axis, *operand.run) : operand.run;
        if (!run || (flow.run && flow.run != run)) judge(Verdict::undecided);
        flow.run = run;
      }
      // Such as the products of every sample with every other.
      if (axes > 1 && operand.run && multiplies(node.op)) judge(Verdict::mixed);
    }
    // A reshape may merge the axis along which a broadcast repeated values with one along which they differ.
    if (flow.axis && !flow.run && node.op == Op::reshape) {
      const Flow& operand = flows_[node.inputs[0]];
      if (operand.axis) {
        flow.run = run_after_reshape(node, *flow.axis, *operand.axis,
                                     with_batch(graph_[node.inputs[0]].shape[*operand.axis], 1));
      }
      if (!flow.run) judge(Verdict::undecided);
    }
    return flow;
  }

  const Graph& graph_;
  /// Has a copy of each node, for the formulas of positions.
  ir::Builder builder_;
  std::vector<Id> copies_;
  Expr batch_;
  std::vector<Flow> flows_;
  /// Of the sizes that depend on data.
  std::map<std::int64_t, Mixing> of_symbol_;
};

/// An engine's graph has given its weights away, and a pass takes no constant without values.
Graph with_opaque_weights(Graph graph) {
  return ir::rewrite(std::move(graph), [](ir::Builder& b, Node node, Id) {
    const bool is_gone = node.op == Op::constant && node.data.data == nullptr;
    return is_gone ? b.copy(b.broadcast(b.scalar(node.dtype, 0), node.shape)) : b.add(std::move(node));
  });
}

}  // namespace

Mixing find_mixing(const Graph& graph) {
  const std::span<const Port> inputs = visible_inputs(graph);
  const auto has_samples = [&](const Port& port) {
    return graph[port.id].rank() > 0 && graph[port.id].shape[0].variable() != nullptr;
  };
  if (inputs.empty() || !std::ranges::all_of(inputs, has_samples)) return {Verdict::undecided};
  // Every input has as many samples, whatever it calls their number.
  const Expr batch = graph[inputs[0].id].shape[0];
  std::set<int> symbols;
  for (const Port& input : inputs) symbols.insert(graph[input.id].shape[0].variable()->id);
  const auto unified = [&](const Atom& atom) {
    return symbols.contains(atom.id) ? std::optional(batch) : std::nullopt;
  };
  try {
    // Exporters spell the broadcast of a mask as a lookup of each sample.
    const Graph plain = simplify_positions(canonical::substitute_symbols(with_opaque_weights(graph), unified));
    return Tracer(plain, batch).run();
  } catch (const Error&) {
    return {Verdict::undecided};  // Its inputs cannot have equally many samples, or a position overflows.
  }
}

}  // namespace isobit::schedule
