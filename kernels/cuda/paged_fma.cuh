// Paged attention with the bits of attention_fma.cuh. A block takes one head of one token, and passes over its keys
// three times: for the largest score, for the total, and for the result. A thread has one key of each chain, and then
// one column.
//
// Problem: as in paged.cuh, with units() and kCapped.
#pragma once

#include "cuda/paged.cuh"
#include "math/attention.hpp"

namespace isobit {

template <class Problem>
class PagedFmaAttention {
 public:
  ISOBIT_INLINE PagedFmaAttention(const Problem& problem)
      : problem_(problem), tile_(problem, blockIdx.x / Problem::kHeads), head_(blockIdx.x % Problem::kHeads) {}

  ISOBIT_INLINE void run() {
    __shared__ Memory memory;
    if (tile_.tokens() == 0) return;
    const int thread = threadIdx.x, begin = tile_.begin_for(0), end = tile_.end_for(0);
    const int first_chain = begin / kChain, chains = (end + kChain - 1) / kChain;
    const Index row = tile_.row_of(0, head_) * kDepth;
    if (thread < kDepth) memory.q[thread] = Element::decode(problem_.queries()[row + thread]);
    __syncthreads();

    const auto score_in = [&](int chain, bool again) {
      const int key = chain * kChain + thread, place = chain - first_chain;
      if (again && place < kKeptChains) return memory.kept[place][thread];
      const float score = key >= begin && key < end ? score_of(key, memory.q) : minus_infinity();
      if (place < kKeptChains) memory.kept[place][thread] = score;
      return score;
    };
    float largest = minus_infinity();
    for (int chain = first_chain; chain < chains; ++chain) largest = math::max(largest, score_in(chain, false));
    largest = tree_of(largest, memory, [](float a, float b) { return math::max(a, b); });

    // A level holds a subtree that waits for its right neighbour, where the count of chains so far has a 1.
    float subtrees[24] = {};
    for (int chain = first_chain; chain < chains; ++chain) {
      float subtree =
          tree_of(math::exp(score_in(chain, true) - largest), memory, [](float a, float b) { return a + b; });
      int level = 0;
      for (; (chain >> level & 1) != 0; ++level) subtree += subtrees[level];
      subtrees[level] = subtree;
    }
    float total = 0;
    for (int level = 0; chains >> level != 0; ++level) {
      if ((chains >> level & 1) != 0) total += subtrees[level];
    }

    float sum = 0;
    for (int chain = first_chain; chain < chains; ++chain) {
      __syncthreads();
      const int first = chain * kChain, key = first + thread;
      memory.weights[thread] = Element::from(math::exp(score_in(chain, true) - largest) * (1 / total));
      if (key < end) memory.values[thread] = tile_.value(tile_.page_of(key), key, head_ / kGroup);
      __syncthreads();
      if (thread >= kDepth) continue;
      float part = 0;
      const int count = int(smaller(end - first, kChain));
#pragma unroll 16
      for (int i = int(larger(begin - first, 0)); i < count; ++i)
        part = math::fma(memory.weights[i], Element::decode(memory.values[i][thread]), part);
      sum += part;
    }
    if (thread < kDepth) Packed<Element, 1>::store(problem_.result(), row + thread, true, &sum);
  }

 private:
  using Element = typename Problem::Element;
  static constexpr int kChain = 256, kKeptChains = 16, kDepth = Problem::kDepth;
  static constexpr int kGroup = Problem::kHeads / Problem::kSharedHeads;
  static_assert(Problem::kThreads == kChain && kDepth <= kChain && kDepth % 8 == 0);

  struct Memory {
    float q[kDepth], kept[kKeptChains][kChain], weights[kChain], warps[kChain / 32];
    const typename Element::Stored* values[kChain];
  };

  ISOBIT_INLINE float score_of(int key, const float* q) const {
    const auto* k = tile_.key(tile_.page_of(key), key, head_ / kGroup);
    float product = 0;
#pragma unroll 4
    for (int d = 0; d < kDepth; d += 8) {
      const auto eight = Packed<Element, 8>::load(k, d, true);
#pragma unroll
      for (int i = 0; i < 8; ++i) product = math::fma(q[d + i], eight[i], product);
    }
    if (Problem::kCapped) product = math::tanh(product * problem_.units().factor);
    return math::fma(product, problem_.units().scale, 0.0F);
  }

  // Over all threads, as a balanced tree.
  template <class Combine>
  static ISOBIT_INLINE float tree_of(float value, Memory& memory, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value = combine(value, __shfl_xor_sync(~0U, value, distance));
    __syncthreads();
    if (threadIdx.x % 32 == 0) memory.warps[threadIdx.x / 32] = value;
    __syncthreads();
    const float* w = memory.warps;
    return combine(combine(combine(w[0], w[1]), combine(w[2], w[3])),
                   combine(combine(w[4], w[5]), combine(w[6], w[7])));
  }

  const Problem& problem_;
  TokenTile<Problem, 1> tile_;
  int head_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  admit_next_kernel();
  wait_for_previous_kernel();
  PagedFmaAttention<Problem>(problem).run();
}

}  // namespace isobit
