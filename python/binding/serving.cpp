#include "serving.hpp"

#include <array>

#include "engine/state.hpp"
#include "gil.hpp"
#include "ir/variants.hpp"
#include "observer.hpp"
#include "schedule/mixing.hpp"

namespace isobit::python {
namespace {

/// The worst verdict of any variant, and the name of the node that gave it.
nb::tuple find_mixing(const Engine& engine) {
  static constexpr std::array kVerdicts{"apart", "undecided", "mixed"};
  const engine::Module& module = engine.state().module;
  // The size of a batch may choose the variant.
  auto verdict = module.variants.empty() ? schedule::Mixing::Verdict::apart : schedule::Mixing::Verdict::undecided;
  std::string node;
  for (const ir::Graph* graph : ir::graphs_of(module)) {
    const schedule::Mixing mixing = schedule::find_mixing(*graph);
    if (mixing.verdict <= verdict) continue;
    verdict = mixing.verdict;
    node = mixing.origin < 0 ? "" : graph->origins[mixing.origin].name;
  }
  return nb::make_tuple(kVerdicts.at(static_cast<std::size_t>(verdict)), to_text(node));
}

/// Long work within `work` calls `check` about ten times a second, and ends if that raises.
nb::object call_interruptibly(const nb::callable& work, const nb::callable& check) {
  const Interruptible interruptible([&] { with_gil([&] { check(); }); });
  return work();
}

}  // namespace

void bind_serving(nb::module_& module) {
  module.def("find_mixing", &find_mixing);
  module.def("call_interruptibly", &call_interruptibly);
}

}  // namespace isobit::python
