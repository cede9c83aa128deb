// Attention with a running softmax over blocks of 64 keys. Each warp has 16 queries.
// src/cpu/hopper_attention.cpp computes the same bits.
//
// `Products` lays out shared memory and takes the two products: see attention_mma.cuh and attention_wgmma.cuh.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/mma.cuh"
#include "math/attention.hpp"

namespace isobit {

template <class Problem, class Products>
class Attention {
 public:
  ISOBIT_INLINE Attention(const Problem& problem)
      : problem_(problem), warp_row_(__shfl_sync(~0U, threadIdx.x / 32 * 16, 0)), products_(warp_row_) {
    const Index blocks = ceil_quotient(problem.rows(), kRows);
    batch_ = quotient(Index(blockIdx.x), blocks);
    first_row_ = (blockIdx.x - batch_ * blocks) * kRows;
  }

  ISOBIT_INLINE void run() {
    const Index keys = problem_.keys();
    const Index blocks = ceil_quotient(keys, kKeys);
    // Warps past the last query only help with the copies, and with the products of those that they work with.
    const bool multiplies = first_row_ + (warp_row_ & -Products::kRowsTogether) < problem_.rows();
    admit_next_kernel();
    wait_for_previous_kernel();
    load_rows<Problem::kDepth, kRows>(
        problem_.rows(), [&](int row) { return first_row_ + row; }, [&](Index row) { return problem_.q(batch_, row); },
        [](int row, int column) { return Products::q_at(row, column); });
#pragma unroll 1
    for (int block = 0; block < kStages; ++block) load_block(block, blocks);
#pragma unroll 1
    for (Index block = 0; block < blocks; ++block) {
      if (block == 0) await_own_copies<kStages - 1>();
      if (block > 0) await_own_copies<kStages - 2>();
      Products::publish_copies();
      __syncthreads();
      if (block > 0) load_block(block - 1 + kStages, blocks);
      if (!multiplies) continue;
      if (block == 0) products_.take_queries();
      if (keys % kKeys == 0 || block + 1 < blocks) {
        add_block<false>(block, kKeys);
      } else {
        add_block<true>(block, keys % kKeys);
      }
    }
    await_copies<0>();
    if (has_queries()) finish();
  }

 private:
  using Element = typename Problem::Element;
  static constexpr int kKeys = Problem::kKeyBlock, kRows = Problem::kThreads / 2, kStages = Problem::kStages;
  static constexpr int kSums = (Problem::kWidth + 15) / 16 * 8, kResultPitch = 2 * kSums + 8;

  ISOBIT_INLINE bool has_queries() const { return first_row_ + warp_row_ < problem_.rows(); }

  // Rows past `end` become zeros, and so do the columns that fill up the last 16.
  template <int kLength, int kCount, class Choose, class Source, class Target>
  static ISOBIT_INLINE void load_rows(Index end, Choose choose, Source source, Target target) {
    constexpr int kAcross = (kLength + 15) / 16 * 2;
#pragma unroll
    for (int done = 0; done < kCount * kAcross; done += Problem::kThreads) {
      const u32 number = done + threadIdx.x;
      const int line = number / kAcross, column = number % kAcross * 8;
      const Index row = choose(line);
      const bool inside = row < end && column < kLength;
      if (kCount * kAcross % Problem::kThreads == 0 || line < kCount)
        copy_async<16>(target(line, column), source(inside ? row : 0) + (inside ? column : 0), inside ? 16 : 0);
    }
  }

  // Tensor cores add 16 terms at once, in no order. Within each 16 the keys are therefore free to lie so that a
  // thread's scores belong to four adjacent ones, whose bias is one load.
  ISOBIT_INLINE void load_block(Index block, Index blocks) {
    const auto key = [&](int line) { return block * kKeys + (line & ~14) + (line & 6) * 2 + (line & 8) / 4; };
    const int stage = block % kStages;
    if (block < blocks) {
      load_rows<Problem::kDepth, kKeys>(
          problem_.keys(), key, [&](Index row) { return problem_.k(batch_, row); },
          [&](int line, int column) { return Products::k_at(stage, line, column); });
      load_rows<Problem::kWidth, kKeys>(
          problem_.keys(), key, [&](Index row) { return problem_.v(batch_, row); },
          [&](int line, int column) { return Products::v_at(stage, line, column); });
    }
    commit_copies();
  }

  // A thread's element i of a fragment lies in the upper or the lower of its two rows.
  static ISOBIT_INLINE int half_of(int i) { return i / 2 % 2; }
  static ISOBIT_INLINE int place_among_four(int i) { return i / 4 % 2 * 2 + i % 2; }
  static ISOBIT_INLINE int key_of(int i) { return i / 8 * 16 + threadIdx.x % 4 * 4 + place_among_four(i); }

  // Keys past `count` have weights of zero, so the work on whole sixteens of them is left out.
  template <bool kPartial>
  ISOBIT_INLINE void add_block(Index block, int count) {
    const auto present = [&](int sixteen) { return !kPartial || sixteen * 16 < count; };
    float bias[kKeys / 16][2][4];
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const Index row = smaller(first_row_ + warp_row_ + threadIdx.x % 32 / 4 + i % 2 * 8, problem_.rows() - 1);
      const int key = key_of(i / 2 * 8);
      problem_.bias(batch_, row, block * (kKeys / 4) + key / 4,
                    !kPartial        ? 4
                    : present(i / 2) ? count - key
                                     : 0,
                    bias[i / 2][i % 2]);
    }
    float scores[kKeys / 2];
    products_.score(block % kStages, present, scores);

    Array<u32, 4> weights[kKeys / 16] = {};
    if (Products::kRowsTogether == 16 || has_queries()) {
      const float before[2] = {largest_[0], largest_[1]};
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (!present(i / 8)) continue;
        const float score = math::fma(scores[i], problem_.scale(), bias[i / 8][half_of(i)][place_among_four(i)]);
        scores[i] = !kPartial || key_of(i) < count ? score : minus_infinity();
        largest_[half_of(i)] = math::max(largest_[half_of(i)], scores[i]);
      }
      float origin[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        largest_[half] = math::max(largest_[half], __shfl_xor_sync(~0U, largest_[half], 1));
        largest_[half] = math::max(largest_[half], __shfl_xor_sync(~0U, largest_[half], 2));
        origin[half] = softmax_origin(largest_[half]);
      }
      if (block > 0) rescale({softmax_weight(before[0], origin[0]), softmax_weight(before[1], origin[1])});
      const u32 ones = Element::encode(1.0F, 1.0F);
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 2) {
        if (!present(i / 8)) continue;
        weights[i / 8][i / 2 % 4] = Element::encode(softmax_weight(scores[i], origin[half_of(i)]),
                                                    softmax_weight(scores[i + 1], origin[half_of(i)]));
        if (i % 8 == 6) multiply_block(Element(), totals_, weights[i / 8], ones, ones);
      }
    }
    products_.add_values(block % kStages, present, weights, sums_);
  }

  ISOBIT_INLINE void rescale(Array<float, 2> corrections) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] *= corrections[half_of(i)];
#pragma unroll
    for (int i = 0; i < 4; ++i) totals_[i] *= corrections[half_of(i)];
  }

  // The results pass through shared memory, so that each thread stores eight adjacent ones.
  ISOBIT_INLINE void finish() {
    const int lane = threadIdx.x % 32;
    float* results = reinterpret_cast<float*>(dynamic_shared_memory()) + warp_row_ * kResultPitch;
    const bool guard = Problem::kNanGuard || problem_.keys() == 0;
    const float inverse[2] = {1 / totals_[0], 1 / totals_[2]};
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      const int half = half_of(i);
      const float pair[2] = {normalised(sums_[i], totals_[2 * half], inverse[half], guard),
                             normalised(sums_[i + 1], totals_[2 * half], inverse[half], guard)};
      Packed<F32, 2>::store(results, (lane / 4 + half * 8) * kResultPitch + i / 4 * 8 + lane % 4 * 2, true, pair);
    }
    __syncwarp();
    constexpr int kVectors = Problem::kWidth / 8;
#pragma unroll
    for (int done = 0; done < 16 * kVectors; done += 32) {
      const int line = (done + lane) / kVectors, vector = (done + lane) % kVectors;
      const Index row = first_row_ + warp_row_ + line;
      if (line >= 16 || row >= problem_.rows()) continue;
      const auto values = Packed<F32, 8>::load(results, line * kResultPitch + vector * 8, true);
      problem_.finish(batch_, row, vector, problem_.fetch(batch_, row, vector), values.words);
    }
  }

  const Problem& problem_;
  int warp_row_;
  Products products_;
  Index batch_, first_row_;
  float sums_[Products::kSums] = {};
  // The sums of the weights: their product with a column of ones.
  float totals_[4] = {};
  float largest_[2] = {minus_infinity(), minus_infinity()};
};

}  // namespace isobit
