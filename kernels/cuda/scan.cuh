// A running total along each row.
//
// Problem: Element, combine(a, b), rows(), length() and kPieces.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// Where the order matters, a row is one thread's chain. Otherwise a block's threads take a piece each.
template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  using Value = typename Element::Value;
  constexpr int kPieces = Problem::kPieces;
  static_assert(kPieces == 1 || kPieces == Problem::kThreads, "a row in pieces has a block to itself");
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index row = (Index(blockIdx.x) * Problem::kThreads + threadIdx.x) / kPieces;
  if (row >= problem.rows()) return;
  const int piece = threadIdx.x % kPieces;
  const Index length = problem.length();
  const Index share = ceil_quotient(length, kPieces);
  const Index begin = smaller(piece * share, length), end = smaller(begin + share, length);
  const auto* x = static_cast<const typename Element::Stored*>(problem.buffers[0]) + row * length;
  auto* result = static_cast<typename Element::Stored*>(problem.buffers[1]) + row * length;

  Value total = 0;
  if constexpr (kPieces > 1) {
    __shared__ Value totals[kPieces];
    for (Index i = begin; i < end; ++i)
      total = i == begin ? Element::decode(x[i]) : Problem::combine(total, Element::decode(x[i]));
    totals[piece] = total;
    __syncthreads();
    for (int i = 0; i < piece; ++i) total = i == 0 ? totals[0] : Problem::combine(total, totals[i]);
  }
  for (Index i = begin; i < end; ++i) {
    total = i == 0 ? Element::decode(x[i]) : Problem::combine(total, Element::decode(x[i]));
    result[i] = Element::encode(Element::from(total));
  }
}

}  // namespace isobit
