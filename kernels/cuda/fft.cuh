// Fourier transforms. With kFillsTables, one block makes the tables. Otherwise a block takes as many rows at a time as
// fit kCapacity elements of shared memory, or else one row in its share of the work buffer.
//
// Problem: rows(), length(), kIsComplex, kInverse, kFillsTables and kCapacity.
#pragma once

#include "cuda/common.cuh"
#include "math/fourier.hpp"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  admit_next_kernel();
  wait_for_previous_kernel();
  const auto each = [](i64 count, const auto& step) {
    for (i64 i = threadIdx.x; i < count; i += Problem::kThreads) step(i);
    __syncthreads();
  };
  const i64 length = problem.length(), rows = problem.rows();
  if constexpr (Problem::kFillsTables) {
    fill_tables(fourier_of(length, static_cast<Complex*>(problem.buffers[0])), each);
  } else {
    __shared__ Complex staged[Problem::kCapacity];
    const Fourier fourier = fourier_of(length, static_cast<Complex*>(problem.buffers[1]));
    const i64 fitting = Problem::kCapacity / fourier.size;
    const i64 batch = max(min(fitting, (rows + gridDim.x - 1) / gridDim.x), i64(1));
    Complex* work = fitting > 0 ? staged : static_cast<Complex*>(problem.buffers[2]) + blockIdx.x * fourier.size;
    for (i64 row = blockIdx.x * batch; row < rows; row += gridDim.x * batch) {
      const double* x = static_cast<const double*>(problem.buffers[0]) + row * length * (Problem::kIsComplex ? 2 : 1);
      transform(fourier, x, Problem::kIsComplex, Problem::kInverse, min(batch, rows - row), work,
                static_cast<double*>(problem.buffers[3]) + row * length * 2, each);
    }
  }
}

}  // namespace isobit
