// A 16-bit product of few rows by weights in blocks of 4 or 8 bits. They are expanded in registers, on their way to
// mma.sync, so the sum is the chain of every other 16-bit product.
//
// Problem: that of tiles.cuh, with an epilogue for pairs of columns, kBits, kBlockLength, codes() and parameters().
// src/schedule/weight_blocks.hpp describes how those two lie.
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

// The weights of one column in one block.
template <class Element>
class WeightBlock {
 public:
  explicit ISOBIT_INLINE WeightBlock(u32 parameters) : parameters_(parameters) {}

  // The two in byte `at` of a word. A code in the last bits of kBase adds to its value.
  ISOBIT_INLINE u32 pair_of_nibbles(u32 word, int at) const {
    const u32 one = Element::encode(1.0f, 1.0f), base = Element::encode(kBase, kBase), minus_zero = 0x80008000U;
    const u32 raised = (__byte_perm(word, word >> 4, 0x0400 + 0x0101 * at) & 0x000f000fU) | base;
    const u32 lowered = fma_pairs(Element(), __byte_perm(parameters_, 0, 0x3232), one, base) ^ minus_zero;
    return fma_pairs(Element(), fma_pairs(Element(), raised, one, lowered), __byte_perm(parameters_, 0, 0x1010),
                     minus_zero);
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
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  constexpr int kRows = Problem::kRows, kDepth = Problem::kDepth, kThreads = Problem::kThreads, kBits = Problem::kBits;
  constexpr int kSlabs = kRows / 16, kGroups = Problem::kColumns / 8, kOwnGroups = Problem::kOwnColumns / 8;
  constexpr int kChunks = kDepth / 64, kBlocks = kDepth / Problem::kBlockLength, kPitch = kDepth + 8;
  using Codes = Packed<U32, kBits / 2>;
  struct Stage {
    alignas(16) u16 a[kRows][kPitch];
    alignas(16) Codes codes[kGroups][kChunks][32];
    alignas(16) u32 parameters[kGroups][kBlocks][8];
  };
  static_assert(Problem::kStages * sizeof(Stage) <= Problem::kSharedBytes && kGroups / kOwnGroups * 32 == kThreads);
  static_assert(kRows == Problem::kOwnRows && kRows % 16 == 0 && kDepth % 64 == 0 &&
                kDepth % Problem::kBlockLength == 0);
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared_memory());
  const TileOrigin origin = tile_origin<kRows, Problem::kColumns>(problem, blockIdx.x);
  const Index depth = problem.channels();

  // Rows past the end are not loaded. Their sums are dropped, whatever the stage holds.
  const int rows = smaller(problem.rows() - origin.row, kRows);
  const auto load_a = [&](Index step, int stage) {
    for (int i = threadIdx.x; i < rows * (kDepth / 8); i += kThreads) {
      const int row = i / (kDepth / 8), term = i % (kDepth / 8) * 8;
      const bool inside = step * kDepth + term < depth;
      const Index offset = problem.pixel(0, origin.row + row).offset + step * kDepth + term;
      copy_async<16>(&stages[stage].a[row][term], problem.a() + (inside ? offset : 0), inside ? 16 : 0);
    }
  };

  // Each group has `whole` vectors of 16 bytes in all, and `each` in a stage.
  const auto load_groups = [&](void* target, const void* source, int each, Index whole, Index step) {
#pragma unroll
    for (int first = 0; first < kGroups * each; first += kThreads) {
      const int i = first + threadIdx.x;
      const Index group = origin.column / 8 + i / each, at = step * each + i % each;
      const bool inside = at < whole && group * 8 < problem.columns();
      if (first + kThreads <= kGroups * each || i < kGroups * each) {
        copy_async<16>(static_cast<u8*>(target) + 16 * i,
                       static_cast<const u8*>(source) + (inside ? 16 * (group * whole + at) : 0), inside ? 16 : 0);
      }
    }
  };
  const auto load_b = [&](Index step, int stage) {
    load_groups(stages[stage].codes, problem.codes(), kChunks * 4 * kBits, ceil_quotient(depth, 64) * 4 * kBits, step);
    load_groups(stages[stage].parameters, problem.parameters(), kBlocks * 2, depth / Problem::kBlockLength * 2, step);
  };

  const int lane = threadIdx.x % 32, first_group = threadIdx.x / 32 * kOwnGroups;
  float sums[kOwnGroups][kSlabs][4] = {};
  run_pipeline<Problem::kStages, Problem::kConstantWeights>(
      ceil_quotient(depth, kDepth), load_a, load_b, [&](Index, int number) {
        const Stage& stage = stages[number];
        // All that comes from shared memory is read first, so that nothing but mma.sync is on the chain.
        Codes codes[kOwnGroups][kChunks];
        u32 parameters[kOwnGroups][kBlocks];
#pragma unroll
        for (int group = 0; group < kOwnGroups; ++group) {
#pragma unroll
          for (int chunk = 0; chunk < kChunks; ++chunk)
            codes[group][chunk] = stage.codes[first_group + group][chunk][lane];
#pragma unroll
          for (int block = 0; block < kBlocks; ++block)
            parameters[group][block] = stage.parameters[first_group + group][block][lane / 4];
        }
#pragma unroll
        for (int k = 0; k < kDepth; k += 16) {
          Array<u32, 4> left[kSlabs];
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab) left[slab] = load_left<kPitch>(&stage.a[slab * 16][k]);
#pragma unroll
          for (int group = 0; group < kOwnGroups; ++group) {
            const WeightBlock<Element> block(parameters[group][k / Problem::kBlockLength]);
            const u32* words = codes[group][k / 64].words;
            const auto pair = [&](int at) {
              return kBits == 4 ? block.pair_of_nibbles(words[at / 4], at % 4)
                                : block.pair_of_bytes(words[at / 2], at % 2);
            };
            const u32 low = pair(k % 64 / 8), high = pair(k % 64 / 8 + 1);
#pragma unroll
            for (int slab = 0; slab < kSlabs; ++slab)
              multiply_block(Element(), sums[group][slab], left[slab], low, high);
          }
        }
      });

#pragma unroll
  for (int group = 0; group < kOwnGroups; ++group) {
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line) {
      const Index row = origin.row + line * 8 + lane / 4,
                  pair = origin.column / 2 + (first_group + group) * 4 + lane % 4;
      if (row < problem.rows() && 2 * pair < problem.columns())
        problem.finish(0, row, pair, problem.fetch(0, row, pair), &sums[group][line / 2][line % 2 * 2]);
    }
  }
}

}  // namespace isobit
