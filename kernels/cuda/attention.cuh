// Attention by mma.sync, with a running softmax over blocks of 64 keys. Each warp has 16 queries.
// src/cpu/attention.cpp computes the same bits.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/mma.cuh"
#include "math/attention.hpp"

namespace isobit {

template <class Problem>
class Attention {
 public:
  ISOBIT_INLINE Attention(const Problem& problem)
      : problem_(problem), memory_(*reinterpret_cast<Memory*>(dynamic_shared_memory())) {
    const Index blocks = ceil_quotient(problem.rows(), kRows);
    batch_ = quotient(Index(blockIdx.x), blocks);
    first_row_ = (blockIdx.x - batch_ * blocks) * kRows;
  }

  ISOBIT_INLINE void run() {
    const Index keys = problem_.keys();
    const Index blocks = ceil_quotient(keys, kKeys);
    // Warps past the last query only help with the copies.
    const bool active = first_row_ + warp_row() < problem_.rows();
    admit_next_kernel();
    wait_for_previous_kernel();
    load_rows<Problem::kDepth>(memory_.operands.q, first_row_, problem_.rows(),
                               [&](Index row) { return problem_.q(batch_, row); });
#pragma unroll
    for (int block = 0; block < kStages - 1; ++block) load_block(block, blocks);
#pragma unroll 1
    for (Index block = 0; block < blocks; ++block) {
      await_copies<kStages - 2>();
      load_block(block + kStages - 1, blocks);
      if (!active) continue;
      if (block == 0) {
#pragma unroll
        for (int i = 0; i < kDepthBlocks; ++i) q_[i] = load_left<kKeyPitch>(&memory_.operands.q[warp_row()][i * 16]);
      }
      if (keys % kKeys == 0 || block + 1 < blocks) {
        add_block<false>(block, kKeys);
      } else {
        add_block<true>(block, keys % kKeys);
      }
    }
    await_copies<0>();
    if (active) finish();
  }

 private:
  using Element = typename Problem::Element;
  static constexpr int kKeys = Problem::kKeyBlock, kRows = Problem::kThreads / 2, kStages = Problem::kStages;
  static constexpr int kDepthBlocks = (Problem::kDepth + 15) / 16, kWidthBlocks = (Problem::kWidth + 15) / 16;
  static constexpr int kKeyPitch = kDepthBlocks * 16 + 8, kValuePitch = kWidthBlocks * 16 + 8;

  // NVRTC 12.4 takes no anonymous struct here.
  union Memory {
    struct {
      alignas(16) u16 q[kRows][kKeyPitch];
      alignas(16) u16 k[kStages][kKeys][kKeyPitch];
      alignas(16) u16 v[kStages][kKeys][kValuePitch];
    } operands;
    alignas(16) float results[kRows][kValuePitch];
  };

  static ISOBIT_INLINE int warp_row() { return threadIdx.x / 32 * 16; }

  // Rows past `end`, and columns past kLength, become zeros.
  template <int kLength, int kCount, int kPitch, class Locate>
  static ISOBIT_INLINE void load_rows(u16 (&target)[kCount][kPitch], Index first, Index end, Locate locate) {
    constexpr int kAcross = kPitch / 8 - 1;
#pragma unroll
    for (int done = 0; done < kCount * kAcross; done += Problem::kThreads) {
      const u32 number = done + threadIdx.x;
      const int row = number / kAcross, column = number % kAcross * 8;
      const bool inside = first + row < end && column < kLength;
      if (kCount * kAcross % Problem::kThreads == 0 || row < kCount) {
        copy_async<16>(&target[row][column], locate(inside ? first + row : 0) + (inside ? column : 0), inside ? 16 : 0);
      }
    }
  }

  ISOBIT_INLINE void load_block(Index block, Index blocks) {
    if (block < blocks) {
      load_rows<Problem::kDepth>(memory_.operands.k[block % kStages], block * kKeys, problem_.keys(),
                                 [&](Index row) { return problem_.k(batch_, row); });
      load_rows<Problem::kWidth>(memory_.operands.v[block % kStages], block * kKeys, problem_.keys(),
                                 [&](Index row) { return problem_.v(batch_, row); });
    }
    commit_copies();
  }

  // A thread's element i of a fragment lies in the upper or lower of its two rows, at this column.
  static ISOBIT_INLINE int half_of(int i) { return i / 2 % 2; }
  static ISOBIT_INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // Keys past `count` have weights of zero, so the work on whole sixteens of them is left out.
  template <bool kPartial>
  ISOBIT_INLINE void add_block(Index block, int count) {
    const auto present = [&](int i) { return !kPartial || i / 8 * 16 < count; };
    float scores[kKeys / 2] = {};
    float bias[kKeys / 2];
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      const Index row = smaller(first_row_ + warp_row() + threadIdx.x % 32 / 4 + half_of(i) * 8, problem_.rows() - 1);
      problem_.bias(batch_, row, (block * kKeys + column_of(i)) / 2, !kPartial || column_of(i) < count, &bias[i]);
    }
#pragma unroll
    for (int d = 0; d < kDepthBlocks; ++d) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 8) {
        if (!present(i)) continue;
        const Array<u32, 4> k = load_right<kKeyPitch>(&memory_.operands.k[block % kStages][i * 2][d * 16]);
        multiply_block(Element(), &scores[i], q_[d], k[0], k[1]);
        multiply_block(Element(), &scores[i + 4], q_[d], k[2], k[3]);
      }
    }

    const float before[2] = {largest_[0], largest_[1]};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!present(i)) continue;
      scores[i] =
          !kPartial || column_of(i) < count ? math::fma(scores[i], problem_.scale(), bias[i]) : minus_infinity();
      largest_[half_of(i)] = math::max(largest_[half_of(i)], scores[i]);
    }
    float origin[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest_[half] = math::max(largest_[half], __shfl_xor_sync(~0U, largest_[half], 1));
      largest_[half] = math::max(largest_[half], __shfl_xor_sync(~0U, largest_[half], 2));
      origin[half] = softmax_origin(largest_[half]);
      const float correction = softmax_weight(before[half], origin[half]);
#pragma unroll
      for (int i = 0; i < kWidthBlocks * 8 + 4; ++i) {
        if (half_of(i) == half) sums_[i] *= correction;
      }
    }

#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 8) {
      if (!present(i)) continue;
      Array<u32, 4> weights;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        weights[pair] = Element::encode(softmax_weight(scores[i + 2 * pair], origin[pair % 2]),
                                        softmax_weight(scores[i + 2 * pair + 1], origin[pair % 2]));
      }
#pragma unroll
      for (int e = 0; e < kWidthBlocks; ++e) {
        const Array<u32, 4> v = load_right_by_terms<kValuePitch>(&memory_.operands.v[block % kStages][i * 2][e * 16]);
        multiply_block(Element(), &sums_[e * 8], weights, v[0], v[1]);
        multiply_block(Element(), &sums_[e * 8 + 4], weights, v[2], v[3]);
      }
      const u32 ones = Element::encode(1.0F, 1.0F);
      multiply_block(Element(), &sums_[kWidthBlocks * 8], weights, ones, ones);
    }
  }

  // The results pass through shared memory, so that each thread stores eight adjacent ones.
  ISOBIT_INLINE void finish() {
    const int lane = threadIdx.x % 32;
    const bool guard = Problem::kNanGuard || problem_.keys() == 0;
    const float* totals = &sums_[kWidthBlocks * 8];
    const float inverse[2] = {1 / totals[0], 1 / totals[2]};
#pragma unroll
    for (int i = 0; i < kWidthBlocks * 8; i += 2) {
      const int half = half_of(i);
      const float pair[2] = {normalised(sums_[i], totals[2 * half], inverse[half], guard),
                             normalised(sums_[i + 1], totals[2 * half], inverse[half], guard)};
      Packed<F32, 2>::store(memory_.results[warp_row() + lane / 4 + half * 8], column_of(i), true, pair);
    }
    __syncwarp();
    constexpr int kVectors = Problem::kWidth / 8;
#pragma unroll
    for (int done = 0; done < 16 * kVectors; done += 32) {
      const int line = (done + lane) / kVectors, vector = (done + lane) % kVectors;
      const Index row = first_row_ + warp_row() + line;
      if (line >= 16 || row >= problem_.rows()) continue;
      const auto results = Packed<F32, 8>::load(memory_.results[warp_row() + line], vector * 8, true);
      problem_.finish(batch_, row, vector, problem_.fetch(batch_, row, vector), results.words);
    }
  }

  const Problem& problem_;
  Memory& memory_;
  Index batch_, first_row_;
  Array<u32, 4> q_[kDepthBlocks];
  // The last four are the sums of the weights: their product with a column of ones.
  float sums_[kWidthBlocks * 8 + 4] = {};
  float largest_[2] = {minus_infinity(), minus_infinity()};
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  Attention<Problem>(problem).run();
}

}  // namespace isobit
