// A product by mma.sync: one ascending chain of instructions. It takes any geometry and any strides.
//
// Problem: that of tiles.cuh.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/mma.cuh"
#include "cuda/tiles.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  constexpr int kRows = Problem::kRows, kColumns = Problem::kColumns, kDepth = Problem::kDepth;
  constexpr int kSlabs = Problem::kOwnRows / 16, kGroups = Problem::kOwnColumns / 32;
  constexpr int kWarpsAcross = kColumns / Problem::kOwnColumns;
  using Stored = typename Problem::Element::Stored;
  constexpr int kStep = kInstructionDepth<Problem>, kPerCopy = kStep / 2;
  // ldmatrix sees any type as 16-bit values. The gap spreads the rows of a matrix over the banks.
  constexpr int kHalves = kDepth * sizeof(Stored) / 2, kPitch = kHalves + 8;
  struct Stage {
    alignas(16) u16 a[kRows][kPitch];
    alignas(16) u16 b[kColumns][kPitch];
  };
  static_assert(Problem::kStages * sizeof(Stage) <= Problem::kSharedBytes);
  static_assert(kRows / Problem::kOwnRows * kWarpsAcross * 32 == Problem::kThreads);
  static_assert(Problem::kOwnRows % 16 == 0 && Problem::kOwnColumns % 32 == 0 && kDepth % kStep == 0);
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared_memory());
  const TileOrigin origin = tile_origin<kRows, kColumns>(problem, blockIdx.x);
  const Index padded_channels = ceil_quotient(problem.channels(), kStep) * kStep;
  const Index depth = Problem::kTaps * padded_channels;

  constexpr int kLoadersDown = Problem::kThreads / (kHalves / 8);
  static_assert(kRows % kLoadersDown == 0 && kColumns % kLoadersDown == 0, "the loaders must cover a stage");
  const int line = threadIdx.x / (kHalves / 8), copy = threadIdx.x % (kHalves / 8);
  typename Problem::Pixel pixels[kRows / kLoadersDown];
#pragma unroll
  for (int i = 0; i < kRows / kLoadersDown; ++i) {
    pixels[i] = problem.pixel(origin.batch, smaller(origin.row + line + i * kLoadersDown, problem.rows() - 1));
  }
  const auto load_a = [&](Index step, int stage) {
    const Index k = step * kDepth + copy * kPerCopy;
    const Index tap = Problem::kTaps == 1 ? 0 : quotient(k, padded_channels);
    const Index channel = k - tap * padded_channels;
    const Index offset = problem.tap_offset(tap) + channel;
    const int bytes = k < depth ? sizeof(Stored) * larger(smaller(problem.channels() - channel, kPerCopy), 0) : 0;
#pragma unroll
    for (int i = 0; i < kRows / kLoadersDown; ++i) {
      const bool inside = bytes != 0 && problem.inside(pixels[i], tap);
      copy_async<16>(&stages[stage].a[line + i * kLoadersDown][copy * 8],
                     problem.a() + (inside ? pixels[i].offset + offset : 0), inside ? bytes : 0);
    }
  };

  const Index packed_rows = ceil_quotient(problem.columns(), 32) * 32;
  const Stored* b = problem.b() + origin.batch * packed_rows * depth;
  const auto load_b = [&](Index step, int stage) {
    const Index k = step * kDepth + copy * kPerCopy;
#pragma unroll
    for (int i = 0; i < kColumns; i += kLoadersDown) {
      const Index row = origin.column + line + i;
      const bool inside = k < depth && row < packed_rows;
      copy_async<16>(&stages[stage].b[line + i][copy * 8], b + (inside ? row * depth + k : 0), inside ? 16 : 0);
    }
  };

  const int warp_row = threadIdx.x / 32 / kWarpsAcross * Problem::kOwnRows;
  const int warp_column = threadIdx.x / 32 % kWarpsAcross * Problem::kOwnColumns;
  FragmentEpilogue<Problem, kSlabs, 16, Problem::kOwnColumns> epilogue(
      problem, {origin.batch, origin.row + warp_row, origin.column + warp_column});
  typename Problem::Sum sums[kSlabs][kGroups * 16] = {};
  run_pipeline<Problem::kStages, Problem::kConstantWeights>(
      ceil_quotient(depth, kDepth), load_a, load_b, [&](Index, int stage) {
#pragma unroll
        for (int k = 0; k < kHalves; k += 16) {
          Array<u32, 4> left[kSlabs];
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab)
            left[slab] = load_left<kPitch>(&stages[stage].a[warp_row + slab * 16][k]);
#pragma unroll
          for (int pair = 0; pair < kGroups * 2; ++pair) {
            const Array<u32, 4> right = load_right<kPitch>(&stages[stage].b[warp_column + pair * 16][k]);
#pragma unroll
            for (int slab = 0; slab < kSlabs; ++slab) {
              multiply_block(typename Problem::Instruction(), &sums[slab][pair * 8], left[slab], right[0], right[1]);
              multiply_block(typename Problem::Instruction(), &sums[slab][pair * 8 + 4], left[slab], right[2],
                             right[3]);
            }
          }
        }
      });
  epilogue.start();
  epilogue.finish(sums);
}

}  // namespace isobit
