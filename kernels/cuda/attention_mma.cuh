// Attention whose products each warp takes alone, by mma.sync.
#pragma once

#include "cuda/attention.cuh"
#include "cuda/attention_warp_products.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  Attention<Problem, WarpProducts<Problem>>(problem).run();
}

}  // namespace isobit
