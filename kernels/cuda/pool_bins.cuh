// A thread pools one bin of one region, for kLanes adjacent channels.
//
// Problem: Value, kLargest, kLanes, steps() for all threads, the result's height(), width() and channels(), and the
// images(), rows() and columns() of x.
#pragma once

#include "cuda/common.cuh"
#include "math/boxes.hpp"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Value = typename Problem::Value;
  constexpr int kLanes = Problem::kLanes;
  admit_next_kernel();
  wait_for_previous_kernel();
  const Index step = Index(blockIdx.x) * Problem::kThreads + threadIdx.x;
  if (step >= problem.steps()) return;
  const Index channels = problem.channels(), bin = quotient(step * kLanes, channels);
  const Index row = quotient(bin, problem.width()), region = quotient(row, problem.height());
  const i64 image = image_at(static_cast<const i64*>(problem.buffers[1])[region], problem.images());
  const Value* x =
      static_cast<const Value*>(problem.buffers[0]) + image * problem.rows() * problem.columns() * channels;
  const Value* bins = static_cast<const Value*>(problem.buffers[2]) + 6 * region;
  Value results[kLanes];
  pool_bin<Problem::kLargest != 0>(x + (step * kLanes - bin * channels), channels,
                                   bin_axis(bins, row - region * problem.height(), problem.rows()),
                                   bin_axis(bins + 3, bin - row * problem.width(), problem.columns()), results, kLanes);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) static_cast<Value*>(problem.buffers[3])[step * kLanes + i] = results[i];
}

}  // namespace isobit
