// The first few of a long row in order: with kIsFirst, those of each piece of it; otherwise the first of those.
//
// Problem: Element, rows(), length(), wanted(), pieces(), kDescending, kIsFirst and kCapacity.
#pragma once

#include "cuda/ranking.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Key = KeyOf<typename Problem::Element>;
  constexpr int kThreads = Problem::kThreads;
  __shared__ Selection<Key, Problem::kCapacity> selection;
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index block = blockIdx.x, row = quotient(block, problem.pieces());
  const Index length = problem.length(), share = ceil_quotient(length, problem.pieces());
  const Index begin = (block - row * problem.pieces()) * share;
  const int wanted = int(problem.wanted());
  const int found = selection.template select<kThreads>(smaller(share, length - begin), wanted, [&](Index i) {
    if constexpr (Problem::kIsFirst) {
      return ranked_element(problem, row, begin + i);
    } else {
      return static_cast<const Ranked<Key>*>(problem.buffers[0])[row * length + i];
    }
  });
  if (!Problem::kIsFirst) selection.template sort<kThreads>(found);
  for (int i = threadIdx.x; i < wanted; i += kThreads) {
    const Ranked<Key> item = i < found ? selection.items[i] : Ranked<Key>::none();
    if constexpr (Problem::kIsFirst) {
      static_cast<Ranked<Key>*>(problem.buffers[1])[block * wanted + i] = item;
    } else {
      static_cast<i64*>(problem.buffers[1])[block * wanted + i] = item.position;
    }
  }
}

}  // namespace isobit
