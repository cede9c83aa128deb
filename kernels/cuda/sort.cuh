// Sorts short rows in shared memory.
//
// Problem: Element, rows(), length(), wanted(), kDescending and rows_per_block(). Padded to a power of 2 each, those
// rows have at most two elements for each thread.
#pragma once

#include "cuda/ranking.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Item = Ranked<KeyOf<typename Problem::Element>>;
  constexpr int kThreads = Problem::kThreads;
  __shared__ Item items[2 * kThreads];
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index first = Index(blockIdx.x) * problem.rows_per_block();
  const int rows = int(smaller(problem.rows_per_block(), problem.rows() - first));
  const int length = int(problem.length()), wanted = int(problem.wanted()), span = power_of_two_from(length);
  for (int i = threadIdx.x; i < rows * span; i += kThreads)
    items[i] = i % span < length ? ranked_element(problem, first + i / span, i % span) : Item::none();
  sort_spans<kThreads>(items, rows * span, span);
  i64* result = static_cast<i64*>(problem.buffers[1]) + first * wanted;
  for (int i = threadIdx.x; i < rows * span; i += kThreads) {
    if (i % span < wanted) result[i / span * wanted + i % span] = items[i].position;
  }
}

}  // namespace isobit
