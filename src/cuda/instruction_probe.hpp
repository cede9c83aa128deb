// Runs single instructions of a GPU on given values. The driver compiles them, so no NVRTC is needed.
#pragma once

#include <cstdint>
#include <span>

#include "cuda/device.hpp"

namespace isobit::cuda {

/// What one thread of a warp gives to mma.sync with the shape m16n8, and to ex2.approx.ftz.f32.
struct InstructionOperands {
  std::array<std::uint32_t, 4> a;
  std::array<std::uint32_t, 2> b;
  /// The results replace these.
  std::array<float, 4> sums;
  float exponent;
};

/// `threads` are whole warps. `dtype` is a 16-bit float, or float32 for TF32.
void run_instructions(const Device& device, DType dtype, std::span<InstructionOperands> threads);

}  // namespace isobit::cuda
