#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "ir/plugin.hpp"
#include "schedule/backend.hpp"
#include "schedule/memory.hpp"

namespace isobit::engine {

/// Kernels [first, end) share an arena. Kernel `end`, if there is one, finds sizes.
struct Segment {
  int first, end;
  /// A layout for all sizes that the plan allows, unless that would be vast.
  std::optional<schedule::MemoryPlan> at_bounds;
};

/// Constants in a back end's memory, by their address and size on the host. Plans that have one in common share it.
using Uploads = std::map<std::pair<const void*, std::size_t>, std::shared_ptr<void>>;

/// A plan with its kernels compiled, its plugins found and its constants in the back end's memory.
struct CompiledPlan {
  /// `plugins` must hold those that the plan calls, and outlive this object.
  CompiledPlan(std::shared_ptr<const schedule::Plan> source, schedule::Backend& backend,
               std::span<const std::int64_t> typical, const Plugins& plugins = {}, Uploads* uploads = nullptr,
               bool is_body = false);

  std::shared_ptr<const schedule::Plan> plan;
  /// By plugin step.
  std::map<int, Plugin::Kernel> plugin_kernels;
  std::unique_ptr<schedule::Executable> executable;
  /// By buffer; null for all but the constants.
  std::vector<std::shared_ptr<void>> constants;
  /// By control step.
  std::map<int, std::vector<CompiledPlan>> bodies;
  std::vector<Segment> segments;
};

/// By output, the axes whose sizes only a run can find.
std::vector<Ints> axes_from_data(const schedule::Plan& plan);

/// What messages call a step.
std::string place_of(const schedule::Plan& plan, const schedule::Kernel& kernel);

}  // namespace isobit::engine
