#include "schedule/schedule.hpp"

#include <utility>

#include "canonical/passes.hpp"
#include "schedule/lowering.hpp"
#include "schedule/operands.hpp"
#include "schedule/repeats.hpp"
#include "schedule/siblings.hpp"
#include "schedule/untangle.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Op;

/// Stores some tensors with their axes in a random order.
ir::Graph scramble_layouts(ir::Graph graph, std::uint64_t seed) {
  return ir::rewrite(std::move(graph), [&](ir::Builder& b, ir::Node node, Id old) {
    const bool computed = node.op >= Op::map && node.op <= Op::attention && !ir::is_view(node.op);
    const Id id = b.add(std::move(node));
    std::uint64_t random = mix(~seed, old);
    if (!computed || random % 8 != 0) return id;
    Ints order = row_major(b.rank(id));
    for (std::size_t size = order.size(); size > 1; --size)
      std::swap(order[size - 1], order[(random = mix(random, size)) % size]);
    return b.permute(b.copy(b.permute(id, order)), ir::inverse_order(order));
  });
}

}  // namespace

Plan make_plan(ir::Graph graph, const Options& options) {
  if (options.evaluate) graph = without_repeats(std::move(graph), options.evaluate);
  const bool merges = options.evaluate && (!options.seed || mix(*options.seed, 0) % 2 == 0);
  ir::Graph prepared = merges ? merge_sibling_products(std::move(graph)) : std::move(graph);
  if (options.seed) prepared = scramble_layouts(std::move(prepared), *options.seed);
  prepared = prepare_operands(untangle_views(std::move(prepared)), options.traits);
  if (options.evaluate)
    prepared = canonical::fold_in_place(std::move(prepared), options.evaluate, canonical::Folding::compact);
  Layouts layouts(prepared);
  Plan plan = lower(prepared, layouts, fuse(prepared, layouts, options.traits, options.seed));
  for (Kernel& kernel : plan.kernels) {
    for (const auto& body : kernel.node.bodies)
      kernel.bodies.push_back(std::make_shared<const Plan>(make_plan(*body, options)));
  }
  return plan;
}

}  // namespace isobit::schedule
