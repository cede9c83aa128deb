#pragma once

#include <string>
#include <utility>
#include <vector>

#include "isobit/isobit.hpp"

namespace isobit::engine {

struct Diagnosis {
  /// What was looked at, and what was found.
  std::vector<std::pair<std::string, std::string>> findings;
  /// A machine without a GPU is healthy too.
  bool is_healthy = true;
};

/// Looks at the driver, NVRTC and the tensor cores of `options.device`, and compares a small model's bits with the
/// CPU's.
Diagnosis diagnose(const BuildOptions& options);

}  // namespace isobit::engine
