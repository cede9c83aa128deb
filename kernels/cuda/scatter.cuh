// Applies updates in order without atomics. They are sorted by the row that they reach, so the thread of each element
// of the result finds its own by bisection.
//
// Problem: Element, combine(a, b), kOverwrites, rows() updates of length() each, and the result's elements().
#pragma once

#include "cuda/common.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  using Stored = typename Element::Stored;
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index element = Index(blockIdx.x) * Problem::kThreads + threadIdx.x, length = problem.length();
  if (element >= problem.elements()) return;
  const Index row = quotient(element, length);
  const Stored* updates = static_cast<const Stored*>(problem.buffers[1]) + (element - row * length);
  const i64* targets = static_cast<const i64*>(problem.buffers[2]);
  const auto count_before = [&](Index target) {
    Index low = 0;
    for (Index high = problem.rows(); low < high;) {
      const Index middle = low + ((high - low) >> 1);
      if (targets[middle] < target) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  };
  Stored value = static_cast<const Stored*>(problem.buffers[0])[element];
  const Index end = count_before(row + 1);
  if (end > 0 && targets[end - 1] == row) {
    const Index begin = Problem::kOverwrites ? end - 1 : count_before(row);
#pragma unroll 8
    for (Index i = begin; i < end; ++i)
      value = Element::encode(
          Element::from(Problem::combine(Element::decode(value), Element::decode(updates[i * length]))));
  }
  static_cast<Stored*>(problem.buffers[3])[element] = value;
}

}  // namespace isobit
