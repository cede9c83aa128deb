// Applies updates in order without atomics: each element of the result belongs to one thread, and every block looks
// through all the updates for those that reach its own stretch.
//
// Problem: Element, combine(a, b), rows() updates of length() each, target(update), elements() and the slot kResult.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  using Stored = typename Element::Stored;
  constexpr int kThreads = Problem::kThreads;
  __shared__ Index starts[kThreads];
  __shared__ u32 hits[kThreads / 32];
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index length = problem.length();
  const Index share = ceil_quotient(ceil_quotient(problem.elements(), kThreads), gridDim.x) * kThreads;
  const Index begin = smaller(blockIdx.x * share, problem.elements()), end = smaller(begin + share, problem.elements());
  auto* result = static_cast<Stored*>(problem.buffers[Problem::kResult]);
  for (Index i = begin + threadIdx.x; i < end; i += kThreads)
    result[i] = static_cast<const Stored*>(problem.buffers[0])[i];

  for (Index first = 0; first < problem.rows(); first += kThreads) {
    const Index row = first + threadIdx.x < problem.rows() ? problem.target(first + threadIdx.x) : -1;
    starts[threadIdx.x] = row * length;
    const u32 mask = __ballot_sync(~0U, row >= 0 && row * length < end && (row + 1) * length > begin);
    if (threadIdx.x % 32 == 0) hits[threadIdx.x / 32] = mask;
    __syncthreads();
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      for (u32 left = hits[warp]; left != 0; left &= left - 1) {
        const int update = warp * 32 + __ffs(left) - 1;
        const Index start = starts[update], low = larger(start, begin);
        const Stored* values = static_cast<const Stored*>(problem.buffers[1]) + (first + update) * length;
        for (Index i = low + ((threadIdx.x - low) & (kThreads - 1)); i < smaller(start + length, end); i += kThreads) {
          result[i] = Element::encode(
              Element::from(Problem::combine(Element::decode(result[i]), Element::decode(values[i - start]))));
        }
      }
    }
    __syncthreads();
  }
}

// Takes `row` one axis further in. Returns -1 once an index is out of range.
ISOBIT_INLINE Index descend(Index row, const void* indices, Index update, Index size) {
  const i64 index = static_cast<const i64*>(indices)[update];
  return row < 0 || index < -i64(size) || index >= size ? -1 : row * size + Index(index < 0 ? index + size : index);
}

}  // namespace isobit
