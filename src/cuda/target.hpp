#pragma once

#include <string>
#include <string_view>

#include "cuda/costs.hpp"

namespace isobit::cuda {

constexpr int kOldestArchitecture = 75;

/// What the driver keeps of a multiprocessor's shared memory for each block.
constexpr int kReservedSharedBytes = 1024;

/// What kernels are written and compiled for.
struct Target {
  /// 10 * major + minor. Code is compiled for this one.
  int architecture = 0;
  /// The architecture whose instructions kernels use. It is lower only where ISOBIT_FORCE_GPU_PATH says so.
  int features = 0;
  int shared_bytes = 0;
  int multiprocessors = 0;
  Costs costs{};

  [[nodiscard]] std::string name() const { return "sm_" + std::to_string(architecture); }
  [[nodiscard]] bool has_tensor_cores() const { return features >= 80; }
  [[nodiscard]] bool has_wgmma() const { return features == 90; }
  /// Whether a kernel may start before the one before it has ended.
  [[nodiscard]] bool overlaps_launches() const { return features >= 90; }
  /// The most shared memory with which this many blocks fit one multiprocessor.
  [[nodiscard]] int shared_bytes_each(int blocks) const {
    return (shared_bytes + kReservedSharedBytes) / blocks - kReservedSharedBytes;
  }
};

/// The limits of a typical GPU of the architecture `name`, such as "sm_90". Throws on a name that is not one.
Target target_named(std::string_view name);

}  // namespace isobit::cuda
