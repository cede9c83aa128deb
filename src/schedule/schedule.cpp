#include "schedule/schedule.hpp"

#include <algorithm>
#include <utility>

#include "canonical/passes.hpp"
#include "ir/weight_blocks.hpp"
#include "schedule/carried_casts.hpp"
#include "schedule/gates.hpp"
#include "schedule/joined_updates.hpp"
#include "schedule/lowering.hpp"
#include "schedule/operands.hpp"
#include "schedule/positions.hpp"
#include "schedule/repeats.hpp"
#include "schedule/scatters.hpp"
#include "schedule/siblings.hpp"
#include "schedule/stages.hpp"
#include "schedule/unread_rows.hpp"
#include "schedule/untangle.hpp"
#include "schedule/weight_blocks.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;

/// Stores some tensors with their axes in a random order.
ir::Graph scramble_layouts(ir::Graph graph, std::uint64_t seed) {
  return ir::rewrite(std::move(graph), [&](ir::Builder& b, ir::Node node, Id old) {
    const bool computed =
        !node.inputs.empty() && !ir::is_view(node.op) && !ir::is_on_host(node.op) && node.op != ir::Op::update;
    const Id id = b.add(std::move(node));
    std::uint64_t random = mix(~seed, old);
    if (!computed || random % 8 != 0) return id;
    Ints order = row_major(b.rank(id));
    for (std::size_t size = order.size(); size > 1; --size)
      std::swap(order[size - 1], order[(random = mix(random, size)) % size]);
    return b.permute(b.copy(b.permute(id, order)), ir::inverse_order(order));
  });
}

Plan plan_graph(ir::Graph graph, const Turns& turns, const Options& options, const Dump& dump) {
  using ir::Graph;
  const auto& [traits, seed, evaluate, state, place] = options;
  const bool folds = static_cast<bool>(evaluate);
  const bool merges = folds && (!seed || mix(*seed, 0) % 2 == 0);
  const auto repeats = [&](Graph g) { return without_repeats(std::move(g), options.evaluate); };
  const bool has_blocks = std::ranges::any_of(graph.nodes, ir::has_weight_blocks);
  const bool has_positions = std::ranges::any_of(
      graph.nodes, [](const ir::Node& node) { return node.op == ir::Op::iota || node.op == ir::Op::gather; });
  const auto blocks = [&](Graph g) { return expand_weight_blocks(std::move(g), options.traits); };
  const auto updates = [&](Graph g) { return with_updates_in_place(std::move(g), options.state, options.traits); };
  const auto scramble = [&](Graph g) { return scramble_layouts(std::move(g), options.seed.value_or(0)); };
  const auto operands = [&](Graph g) { return prepare_operands(std::move(g), options.traits); };
  const auto pack = [&](Graph g) {
    // A body is planned with the constants that it is given.
    const bool is_final = options.place && std::ranges::count(g.nodes, ir::Op::control, &ir::Node::op) == 0;
    return canonical::fold_in_place(std::move(g), is_final ? options.place : options.evaluate,
                                    canonical::Folding::compact);
  };
  graph = ir::run_passes(std::move(graph),
                         {
                             {"repeats", repeats, folds},
                             {"positions", simplify_positions, has_positions && (!seed || mix(*seed, 2) % 2 == 0)},
                             {"unread_rows", without_unread_rows, !seed || mix(*seed, 1) % 2 == 0},
                             {"gates", split_gated_products, merges},
                             {"siblings", merge_sibling_products, merges},
                             {"weight_blocks", blocks, has_blocks},
                             {"carried_casts", carry_casts},
                             {"updates", updates, !state.empty()},
                             {"scatters", with_sorted_scatters, traits.works_in_stages},
                             {"scramble", scramble, seed.has_value()},
                             {"untangle", untangle_views},
                             {"operands", operands},
                             {"pack", pack, folds},
                         },
                         dump);
  Layouts layouts(graph);
  const auto plan_body = [&](const ir::Node& control, const Graph& body) {
    Body ready = specialise_body(graph, control, body, options.evaluate);
    return plan_graph(std::move(ready.graph), ready.turns, {options.traits, options.seed, options.evaluate}, {});
  };
  Plan plan = lower(graph, layouts, fuse(graph, layouts, traits, turns, seed), turns, plan_body);
  if (traits.indexed_stores && !state.empty()) plan = with_joined_updates(std::move(plan));
  if (traits.works_in_stages) plan = in_stages(std::move(plan));
  if (dump.is_enabled()) dump.write("plan.txt", to_string(plan));
  return plan;
}

}  // namespace

Plan make_plan(ir::Graph graph, const Options& options, const Dump& dump) {
  return plan_graph(std::move(graph), {}, options, dump);
}

}  // namespace isobit::schedule
