// One vector of elements per thread.
//
// Problem: count() and compute(number).
#pragma once

#include "cuda/common.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  const Index number = Index(blockIdx.x) * Problem::kThreads + threadIdx.x;
  admit_next_kernel();
  wait_for_previous_kernel();
  if (number < problem.count()) problem.compute(number);
}

}  // namespace isobit
