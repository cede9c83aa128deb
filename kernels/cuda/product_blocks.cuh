// A 16-bit product of few rows by weights in blocks of 4 or 8 bits. They are expanded in registers, on their way to
// mma.sync, so the sum is the chain of every other 16-bit product. They are its left operand, so that an instruction
// takes 8 rows of the result and up to 16 columns.
//
// That chain bounds the kernel, so other warps fill the stages: kWeightLoaders threads with weights, which need not
// wait for the kernel before, and the rest with rows. A stage has kLoadedRows of those.
//
// Problem: that of tiles.cuh, with those constants, an epilogue for single columns, kBits, kBlockLength, codes() and
// parameters(). src/schedule/weight_blocks.hpp describes how those two lie.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/mma.cuh"
#include "cuda/tiles.cuh"

namespace isobit {

// a * b + c on pairs.
ISOBIT_INLINE u32 fma_pairs(F16, u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
ISOBIT_INLINE u32 fma_pairs(BF16, u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half of a word, twice. The compiler turns this form into a modifier of the instruction that reads it.
template <int kHalf>
ISOBIT_INLINE u32 twice(u32 word) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(halves[kHalf]));
  return word;
}

// The weights of one column in one block.
template <class Element>
class WeightBlock {
 public:
  explicit ISOBIT_INLINE WeightBlock(u32 parameters) : parameters_(parameters) {}

  // The two in byte `at` of a word. A code in the last bits of kBase adds to its value.
  ISOBIT_INLINE u32 pair_of_nibbles(u32 word, int at) const {
    constexpr u32 minus_zero = 0x80008000U, one = is_same<Element, F16> ? 0x3c003c00U : 0x3f803f80U;
    const u32 base = Element::encode(kBase, kBase);
    const u32 raised = (__byte_perm(word, word >> 4, 0x0400 + 0x0101 * at) & 0x000f000fU) | base;
    const u32 lowered = fma_pairs(Element(), twice<1>(parameters_), one ^ minus_zero, base ^ minus_zero);
    return fma_pairs(Element(), fma_pairs(Element(), raised, one, lowered), twice<0>(parameters_), minus_zero);
  }

  // The two in half `at` of a word. In float32 their products with the scale are exact.
  ISOBIT_INLINE u32 pair_of_bytes(u32 word, int at) const {
    const float scale = Element::decode(u16(parameters_)), zero = Element::decode(u16(parameters_ >> 16));
    return Element::encode((QUInt8::decode(word, 2 * at) - zero) * scale,
                           (QUInt8::decode(word, 2 * at + 1) - zero) * scale);
  }

 private:
  static constexpr float kBase = is_same<Element, F16> ? 1024 : 128;

  u32 parameters_;
};

template <class Problem>
class BlockProduct {
 public:
  explicit ISOBIT_INLINE BlockProduct(const Problem& problem)
      : problem_(problem),
        origin_(tile_origin<kRows, Problem::kColumns>(problem, blockIdx.x)),
        steps_(ceil_quotient(problem.channels(), kDepth)) {}

  ISOBIT_INLINE void run() const {
    admit_next_kernel();
    const u32 thread = threadIdx.x;
    const u32 first_of_warp = __shfl_sync(~0U, thread, 0);
    if (first_of_warp < kConsumers) return consume();
    if (first_of_warp < kConsumers + kWeightLoaders) {
      if (!Problem::kConstantWeights) wait_for_previous_kernel();
      return produce([&](Index step, Stage& stage) { load_weights(thread - kConsumers, step, stage); });
    }
    wait_for_previous_kernel();
    produce([&](Index step, Stage& stage) { load_rows(thread - kConsumers - kWeightLoaders, step, stage); });
  }

 private:
  using Element = typename Problem::Element;
  static constexpr int kRows = Problem::kRows, kDepth = Problem::kDepth, kStages = Problem::kStages;
  static constexpr int kBits = Problem::kBits, kLoadedRows = Problem::kLoadedRows, kSlabs = kRows / 8;
  static constexpr int kGroups = Problem::kColumns / 8, kOwnGroups = Problem::kOwnColumns / 8;
  static constexpr int kChunks = kDepth / 64, kBlocks = kDepth / Problem::kBlockLength, kPitch = kDepth + 8;
  static constexpr int kConsumers = kGroups / kOwnGroups * 32, kWeightLoaders = Problem::kWeightLoaders;
  static constexpr int kRowLoaders = Problem::kThreads - kConsumers - kWeightLoaders;
  using Codes = Packed<U32, kBits / 2>;
  using Sums = float[kSlabs][4];

  struct Stage {
    alignas(16) u16 a[kLoadedRows][kPitch];
    alignas(16) Codes codes[kGroups][kChunks][32];
    alignas(16) u32 parameters[kGroups][kBlocks][8];
  };
  static_assert(kStages * sizeof(Stage) <= Problem::kSharedBytes && kRowLoaders > 0 && kRowLoaders % 32 == 0);
  static_assert(kRows == Problem::kOwnRows && kRows % 8 == 0 && kLoadedRows <= kRows && kOwnGroups <= 2);
  static_assert(kDepth % 64 == 0 && kDepth % Problem::kBlockLength == 0);

  static ISOBIT_INLINE Stage& stage_at(int number) { return reinterpret_cast<Stage*>(dynamic_shared_memory())[number]; }

  // All warps meet here once for each step: its stage is full, and the one before it is free.
  static ISOBIT_INLINE void meet() { asm volatile("bar.sync 0;" ::: "memory"); }

  template <class Load>
  ISOBIT_INLINE void produce(Load load) const {
    int free = 0;
#pragma unroll 1
    for (Index step = 0; step < steps_ + kStages - 1; ++step) {
      if (step >= kStages - 1) {
        await_own_copies<kStages - 2>();
        meet();
      }
      if (step < steps_) load(step, stage_at(free));
      commit_copies();
      free = free + 1 == kStages ? 0 : free + 1;
    }
  }

  // Rows past the end are not loaded. Their sums are dropped, whatever the stage holds.
  ISOBIT_INLINE void load_rows(u32 thread, Index step, Stage& stage) const {
#pragma unroll
    for (u32 first = 0; first < kLoadedRows * kDepth / 8; first += kRowLoaders) {
      const Index row = (first + thread) / (kDepth / 8), term = (first + thread) % (kDepth / 8) * 8;
      if (row >= kLoadedRows || origin_.row + row >= problem_.rows()) break;
      const bool inside = step * kDepth + term < problem_.channels();
      const Index offset = problem_.pixel(0, origin_.row + row).offset + step * kDepth + term;
      copy_async<16>(&stage.a[row][term], problem_.a() + (inside ? offset : 0), inside ? 16 : 0);
    }
  }

  // Each group has `whole` vectors of 16 bytes in all, and kEach in a stage.
  template <int kEach>
  ISOBIT_INLINE void load_groups(u32 thread, void* target, const void* source, Index whole, Index step) const {
#pragma unroll
    for (u32 first = 0; first < kGroups * kEach; first += kWeightLoaders) {
      const u32 i = first + thread;
      const Index group = quotient(origin_.column, Index(8)) + i / kEach, at = step * kEach + i % kEach;
      const bool inside = (whole % kEach == 0 || at < whole) &&
                          (problem_.columns() % Problem::kColumns == 0 || group * 8 < problem_.columns());
      if (first + kWeightLoaders > kGroups * kEach && i >= kGroups * kEach) break;
      copy_async<16>(static_cast<u8*>(target) + 16 * i,
                     static_cast<const u8*>(source) + (inside ? 16 * (group * whole + at) : 0), inside ? 16 : 0);
    }
  }

  ISOBIT_INLINE void load_weights(u32 thread, Index step, Stage& stage) const {
    const Index depth = problem_.channels();
    load_groups<kChunks * 4 * kBits>(thread, stage.codes, problem_.codes(), ceil_quotient(depth, 64) * 4 * kBits, step);
    load_groups<kBlocks * 2>(thread, stage.parameters, problem_.parameters(), depth / Problem::kBlockLength * 2, step);
  }

  static ISOBIT_INLINE void multiply(const Stage& stage, Sums& sums) {
    const int lane = threadIdx.x % 32, first_group = threadIdx.x / 32 * kOwnGroups;
    // These are read first, so that nothing but mma.sync is on the chain.
    Codes codes[kOwnGroups][kChunks];
    u32 parameters[kOwnGroups][kBlocks];
#pragma unroll
    for (int group = 0; group < kOwnGroups; ++group) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) codes[group][chunk] = stage.codes[first_group + group][chunk][lane];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        parameters[group][block] = stage.parameters[first_group + group][block][lane / 4];
    }
#pragma unroll
    for (int k = 0; k < kDepth; k += 32) {
      Array<u32, 4> rows[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        rows[slab] = load_matrices(&stage.a[(slab * 8 + lane % 8) % kLoadedRows][k + lane / 8 * 8]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Array<u32, 4> weights = {};
#pragma unroll
        for (int i = 0; i < 2 * kOwnGroups; ++i) {
          const int group = i / 2, term = k + half * 16 + i % 2 * 8, pair = term % 64 / 8;
          const WeightBlock<Element> block(parameters[group][term / Problem::kBlockLength]);
          const u32* words = codes[group][term / 64].words;
          weights[i % 2 * 2 + group] = kBits == 4 ? block.pair_of_nibbles(words[pair / 4], pair % 4)
                                                  : block.pair_of_bytes(words[pair / 2], pair % 2);
        }
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          multiply_block(Element(), sums[slab], weights, rows[slab][2 * half], rows[slab][2 * half + 1]);
      }
    }
  }

  // Calls `visit(slab, sum, row, column)` for each of this thread's results.
  template <class Visit>
  ISOBIT_INLINE void for_each_result(Visit visit) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < 2 * kOwnGroups; ++i) {
        const Index row = origin_.row + slab * 8 + threadIdx.x % 4 * 2 + i % 2;
        const Index column = origin_.column + (threadIdx.x / 32 * kOwnGroups + i / 2) * 8 + threadIdx.x % 32 / 4;
        if (row < problem_.rows() && column < problem_.columns()) visit(slab, i, row, column);
      }
    }
  }

  ISOBIT_INLINE void consume() const {
    wait_for_previous_kernel();
    typename Problem::Fetched fetched[kSlabs][4];
    for_each_result(
        [&](int slab, int i, Index row, Index column) { fetched[slab][i] = problem_.fetch(0, row, column); });
    Sums sums = {};
    int filled = 0;
#pragma unroll 1
    for (Index step = 0; step < steps_; ++step) {
      meet();
      multiply(stage_at(filled), sums);
      filled = filled + 1 == kStages ? 0 : filled + 1;
    }
    for_each_result([&](int slab, int i, Index row, Index column) {
      problem_.finish(0, row, column, fetched[slab][i], &sums[slab][i]);
    });
  }

  const Problem& problem_;
  TileOrigin origin_;
  Index steps_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  BlockProduct<Problem>(problem).run();
}

}  // namespace isobit
