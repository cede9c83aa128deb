// A product by mma.sync for short sums, as in an RGB stem or a narrow layer, whose rows are too short for the
// copy engines. The weights stay in shared memory, and each warp reads its operands straight into registers, where
// the first-level cache serves the windows' overlap.
//
// A thread takes eight adjacent bytes of a block. So the order within an instruction must not matter, as it does not
// to integers or from Hopper on.
//
// Problem: that of tiles.cuh, whose one tile spans all columns and terms, with kWeightPitch.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/mma.cuh"
#include "cuda/tiles.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  constexpr int kSlabs = Problem::kOwnRows / 16, kColumns = Problem::kColumns, kPitch = Problem::kWeightPitch;
  using Stored = typename Problem::Element::Stored;
  using Terms = Packed<U32, 2>;
  constexpr int kStep = kInstructionDepth<Problem>, kPerCopy = kStep / 2, kPerThread = kStep / 4;
  constexpr int kBlocksPerTap = Problem::kDepth / Problem::kTaps / kStep;
  static_assert(kColumns * kPitch * sizeof(Stored) <= Problem::kSharedBytes && kPitch >= Problem::kDepth);
  static_assert(Problem::kRows / Problem::kOwnRows * 32 == Problem::kThreads && Problem::kOwnRows % 16 == 0);
  static_assert(kBlocksPerTap * kStep * Problem::kTaps == Problem::kDepth && kColumns % 32 == 0);
  auto* weights = reinterpret_cast<Stored(*)[kPitch]>(dynamic_shared_memory());
  const int lane = threadIdx.x % 32;

  admit_next_kernel();
  if (!Problem::kConstantWeights) wait_for_previous_kernel();
  for (u32 i = threadIdx.x; i < kColumns * Problem::kDepth / kPerCopy; i += Problem::kThreads) {
    const u32 term = i * kPerCopy;
    copy_async<16>(&weights[term / Problem::kDepth][term % Problem::kDepth], problem.b() + term, 16);
  }
  commit_copies();
  await_copies<0>();
  if (Problem::kConstantWeights) wait_for_previous_kernel();

  for (Index row = Index(blockIdx.x) * Problem::kRows + threadIdx.x / 32 * Problem::kOwnRows; row < problem.rows();
       row += Index(gridDim.x) * Problem::kRows) {
    typename Problem::Pixel pixels[2 * kSlabs];
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line)
      pixels[line] = problem.pixel(0, smaller(row + line * 8 + lane / 4, problem.rows() - 1));
    typename Problem::Sum sums[kSlabs][kColumns / 2] = {};
#pragma unroll
    for (int block = 0; block < Problem::kDepth / kStep; ++block) {
      const int tap = block / kBlocksPerTap, channel = block % kBlocksPerTap * kStep + lane % 4 * kPerThread;
      Array<u32, 4> left[kSlabs];
#pragma unroll
      for (int line = 0; line < 2 * kSlabs; ++line) {
        const bool inside = channel < problem.channels() && problem.inside(pixels[line], tap);
        const auto terms =
            Terms::load(problem.a() + (pixels[line].offset + problem.tap_offset(tap) + channel), 0, inside);
        left[line / 2][line % 2] = terms.words[0];
        left[line / 2][line % 2 + 2] = terms.words[1];
      }
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        const auto right = Terms::load(&weights[column + lane / 4][block * kStep + lane % 4 * kPerThread], 0, true);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab)
          multiply_block(typename Problem::Instruction(), &sums[slab][column / 2], left[slab], right.words[0],
                         right.words[1]);
      }
    }
    FragmentEpilogue<Problem, kSlabs, 16, kColumns> epilogue(problem, {0, row, 0});
    epilogue.start();
    epilogue.finish(sums);
    // Keeps the compiler from holding all the weights in registers across tiles.
    asm volatile("" ::: "memory");
  }
}

}  // namespace isobit
