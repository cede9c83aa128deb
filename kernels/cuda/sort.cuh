// A stable sort by counting: an element's place is the number that come before it. The work is quadratic in the row.
//
// Problem: Element, rows(), length() and kDescending.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index length = problem.length();
  const Index number = Index(blockIdx.x) * Problem::kThreads + threadIdx.x;
  if (number >= problem.rows() * length) return;
  const Index start = quotient(number, length) * length;
  const auto* x = static_cast<const typename Element::Stored*>(problem.buffers[0]);
  const auto own = Element::decode(x[number]);
  const auto before = [](auto a, auto b) { return Problem::kDescending ? sorts_before(b, a) : sorts_before(a, b); };
  Index place = start;
  for (Index i = start; i < start + length; ++i) {
    const auto other = Element::decode(x[i]);
    place += i < number ? !before(own, other) : before(other, own);
  }
  static_cast<i64*>(problem.buffers[1])[place] = number - start;
}

}  // namespace isobit
