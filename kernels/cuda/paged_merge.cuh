// Merges the segments that blocks of paged_mma.cuh have summed, in ascending order. A thread has one column.
//
// Problem: Element, Weights, kDepth, kHeads, kSegmentPitch; tokens(), segments(), segment_sums(), result().
#pragma once

#include "cuda/common.cuh"
#include "math/attention.hpp"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  constexpr int kDepth = Problem::kDepth;
  const Index element = Index(blockIdx.x) * Problem::kThreads + threadIdx.x, row = quotient(element, Index(kDepth));
  admit_next_kernel();
  wait_for_previous_kernel();
  if (row >= problem.tokens() * Problem::kHeads) return;
  float offset = minus_infinity(), total = 0, sum = 0;
#pragma unroll 8
  for (Index segment = 0; segment < problem.segments(); ++segment) {
    const float* sums = problem.segment_sums() + (row * problem.segments() + segment) * Problem::kSegmentPitch;
    const SegmentMerge merge = merge_segments<typename Problem::Weights>(offset, sums[kDepth]);
    offset = merge.offset;
    total = merged(total, sums[kDepth + 1], merge);
    sum = merged(sum, sums[element - row * kDepth], merge);
  }
  const float result = normalised(sum, total, 1 / total, false, false);
  Packed<typename Problem::Element, 1>::store(problem.result(), element, true, &result);
}

}  // namespace isobit
