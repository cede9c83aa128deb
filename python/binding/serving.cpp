#include "serving.hpp"

#include <array>

#include "engine/state.hpp"
#include "ir/mixing.hpp"
#include "ir/variants.hpp"
#include "observer.hpp"

namespace isobit::python {
namespace {

/// The worst verdict of any variant, and the name of the node that gave it.
nb::tuple find_mixing(const Engine& engine) {
  static constexpr std::array kVerdicts{"apart", "undecided", "mixed"};
  const engine::Module& module = engine.state().module;
  // The size of a batch may choose the variant.
  auto verdict = module.variants.empty() ? ir::Mixing::Verdict::apart : ir::Mixing::Verdict::undecided;
  std::string node;
  for (const ir::Graph* graph : ir::graphs_of(module)) {
    const ir::Mixing mixing = ir::find_mixing(*graph);
    if (mixing.verdict <= verdict) continue;
    verdict = mixing.verdict;
    node = mixing.origin < 0 ? "" : graph->origins[mixing.origin].name;
  }
  return nb::make_tuple(kVerdicts.at(static_cast<std::size_t>(verdict)), to_text(node));
}

}  // namespace

void bind_serving(nb::module_& module) { module.def("find_mixing", &find_mixing); }

}  // namespace isobit::python
