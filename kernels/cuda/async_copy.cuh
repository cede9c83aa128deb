// Copies from global to shared memory that run beside the arithmetic. Before sm_80 they are ordinary copies.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// Fills kBytes (4 or 16) at `target` with the first `valid` bytes of `source`, then zeros.
template <int kBytes>
ISOBIT_INLINE void copy_async(void* target, const void* source, int valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(valid)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)), "l"(source), "r"(valid)
                 : "memory");
  }
#else
  using Words = Packed<F32, kBytes / 4>;
  *static_cast<Words*>(target) = Words::load(source, 0, valid != 0);
#endif
}

ISOBIT_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most kPending of the groups that this thread committed are unfinished.
template <int kPending>
ISOBIT_INLINE void await_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// The same for the whole block.
template <int kPending>
ISOBIT_INLINE void await_copies() {
  await_own_copies<kPending>();
  __syncthreads();
}

// The ring of stages of a product. Each of the three takes a step and the stage that holds it.
template <int kStages, bool kConstantWeights, class LoadA, class LoadB, class Multiply>
ISOBIT_INLINE void run_pipeline(Index steps, LoadA load_a, LoadB load_b, Multiply multiply) {
  admit_next_kernel();
  if (!kConstantWeights) wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages - 1 && step < steps; ++step) load_b(step, step);
  if (kConstantWeights) wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) load_a(step, step);
    commit_copies();
  }
  int filled = 0;
  int free = kStages - 1;
#pragma unroll 1
  for (Index step = 0; step < steps; ++step) {
    await_copies<kStages - 2>();
    if (step + kStages - 1 < steps) {
      load_a(step + kStages - 1, free);
      load_b(step + kStages - 1, free);
    }
    commit_copies();
    multiply(step, filled);
    free = filled;
    filled = filled + 1 == kStages ? 0 : filled + 1;
  }
}

}  // namespace isobit
