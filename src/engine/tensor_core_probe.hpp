// Holds a GPU's tensor cores, or recordings of some, to the rule of their architecture.
#pragma once

#include <string>
#include <string_view>

#include "cuda/device.hpp"

namespace isobit::engine {

struct ProbeResult {
  std::int64_t results = 0, differing = 0;
  /// Of all that the GPU gave.
  std::string digest{};
};

/// Runs ordinary and extreme values through the instructions whose bits the CPU replays. The architecture must have a
/// rule.
ProbeResult probe_tensor_cores(const cuda::Device& device);

/// c[i] plus the products along row i of a and b, by the rule. All are float32 on the host, and the operands are exact
/// in `format`: "float16", "bfloat16", "tf32", "e4m3" or "e5m2".
Tensor replay_instructions(std::string_view architecture, std::string_view format, const Tensor& a, const Tensor& b,
                           const Tensor& c);

}  // namespace isobit::engine
