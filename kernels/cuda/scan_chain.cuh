// A running total along each row, as one thread's chain.
//
// Problem: Element, combine(a, b), identity(), rows() and length().
#pragma once

#include "cuda/common.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  using Stored = typename Element::Stored;
  constexpr int kAhead = 16;
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index row = Index(blockIdx.x) * Problem::kThreads + threadIdx.x, length = problem.length();
  if (row >= problem.rows()) return;
  const Stored* x = static_cast<const Stored*>(problem.buffers[0]) + row * length;
  Stored* result = static_cast<Stored*>(problem.buffers[1]) + row * length;
  auto total = problem.identity();
  for (Index first = 0; first < length; first += kAhead) {
    Stored terms[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) terms[i] = x[smaller(first + i, length - 1)];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      total = Problem::combine(total, Element::decode(terms[i]));
      if (first + i < length) result[first + i] = Element::encode(Element::from(total));
    }
  }
}

}  // namespace isobit
