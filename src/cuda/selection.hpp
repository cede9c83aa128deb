#pragma once

#include <memory>
#include <vector>

#include "cuda/backend.hpp"
#include "cuda/variant.hpp"

namespace isobit::cuda {

struct CompiledKernel {
  std::string name;
  Variant variant;
  /// Null without a device.
  Owned function;
};

/// Chooses and compiles a variant for each of a plan's kernels but its host steps: the one that the engine file
/// names, or else a random one if there is a seed, the fastest of those timed, or the one with the lowest estimate.
/// A file whose choices no longer apply is reported unless `has_reported_loss`, which is then set.
std::vector<CompiledKernel> select_kernels(const schedule::Plan& plan, std::span<const std::int64_t> typical,
                                           const Options& options, bool& has_reported_loss);

}  // namespace isobit::cuda
