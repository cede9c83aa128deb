#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "ir/plugin.hpp"
#include "schedule/backend.hpp"

namespace isobit::engine {

/// A plan with its kernels compiled, its plugins found and its constants in the back end's memory.
struct CompiledPlan {
  /// `plugins` must hold those that the plan calls, and outlive this object.
  CompiledPlan(std::shared_ptr<const schedule::Plan> source, schedule::Backend& backend,
               std::span<const std::int64_t> typical, const Plugins& plugins = {});

  std::shared_ptr<const schedule::Plan> plan;
  /// By plugin step.
  std::map<int, Plugin::Kernel> plugin_kernels;
  std::unique_ptr<schedule::Executable> executable;
  /// By buffer; null for all but the constants.
  std::vector<void*> constants;
  Tensor constant_memory;
  /// By control step.
  std::map<int, std::vector<CompiledPlan>> bodies;
  /// The bytes to reserve at once for the kernels up to the first step that finds sizes; 0 for only what a run needs.
  std::int64_t expected_arena = 0;
};

/// Memory can be laid out only up to such a step, until it has been taken.
inline bool finds_sizes(const schedule::Kernel& kernel) {
  return kernel.is<schedule::Measure>() || kernel.is<schedule::Control>();
}

/// What messages call a step.
std::string place_of(const schedule::Plan& plan, const schedule::Kernel& kernel);

}  // namespace isobit::engine
