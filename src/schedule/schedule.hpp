// The passes that may not change a value: layout, fusion and the order of kernels.
#pragma once

#include <cstdint>
#include <optional>

#include "canonical/canonical.hpp"
#include "schedule/plan.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {

struct Options {
  Traits traits;
  /// Makes layouts and fusion cuts random.
  std::optional<std::uint64_t> seed{};
  /// Does ahead of time what depends on constants alone, such as packing weights. May be empty.
  canonical::Evaluator evaluate{};
  /// The memory of these inputs may be written.
  std::vector<StatePair> state{};
  /// If given, it stands in for `evaluate` where only kernels read the results, which may then lie on a device.
  canonical::Evaluator place{};
};

/// Plans a graph whose arithmetic has been applied. The same graph and options give the same plan.
Plan make_plan(ir::Graph graph, const Options& options, const Dump& dump = {});

}  // namespace isobit::schedule
