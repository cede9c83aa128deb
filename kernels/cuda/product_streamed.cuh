// A 16-bit product of few rows whose weights come from the GPU's memory, on Hopper. It has the chain of
// product_mma.cuh.
//
// The weights are the instruction's left operand, so a tile has as few as 16 columns and 8 rows. A block takes half of
// the shared memory, so the next product fills its ring while the small kernels before it run.
//
// Problem: that of tiles.cuh, with an epilogue for single columns; kPace, the cycles in which the memory delivers a
// stage to every block.
#pragma once

#include "cuda/tma.cuh"
#include "cuda/wgmma.cuh"

namespace isobit {

template <class Problem>
class StreamedProduct {
 public:
  ISOBIT_INLINE StreamedProduct(const Problem& problem)
      : problem_(problem),
        down_(ceil_quotient(problem.rows(), kRows)),
        tiles_(down_ * ceil_quotient(ceil_quotient(problem.columns(), 32) * 32, kColumns)) {}

  ISOBIT_INLINE void run(const TensorMap& a, const TensorMap& b) const {
    const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    if (warp == kWarps && elect_one()) prefetch(a);
    if (warp == kWarps + 1 && elect_one()) prefetch(b);
    if (threadIdx.x < kStages) {
      full(threadIdx.x).initialise(2);
      empty(threadIdx.x).initialise(kWarps);
      publish_barriers();
    }
    __syncthreads();
    admit_next_kernel();
    if (warp < kWarps) return consume(warp);
    if (warp == kWarps && elect_one()) produce_rows(a);
    if (warp == kWarps + 1 && elect_one()) produce_weights(b);
  }

 private:
  static constexpr int kRows = Problem::kRows, kColumns = Problem::kColumns, kStages = Problem::kStages;
  // A stage has kSlices slices of the weights, then those of the rows. A slice has 128 swizzled bytes of each line.
  static constexpr int kSlices = Problem::kDepth / 64, kWarps = 4, kSums = kRows / 2;
  static constexpr int kRowBytes = kSlices * kRows * 128, kWeightBytes = kSlices * kColumns * 128;
  static constexpr int kStageBytes = kRowBytes + kWeightBytes;

  static_assert(kRows % 8 == 0 && kColumns % 16 == 0 && kColumns <= 64 && Problem::kDepth % 64 == 0 &&
                Problem::kConstantWeights);
  static_assert(Problem::kThreads == (kWarps + 2) * 32 && kStages <= Problem::kThreads);
  static_assert(kStages * (kStageBytes + 16) <= Problem::kSharedBytes, "the stages, and two barriers for each");
  static_assert(kStages * kStageBytes - kRowBytes + (64 - kColumns) * 128 <= Problem::kSharedBytes,
                "an instruction reads 64 lines, and the sums of those beyond the tile are dropped");

  ISOBIT_INLINE u32 address_of(int stage) const {
    return shared_address(dynamic_shared_memory()) + stage * kStageBytes;
  }
  ISOBIT_INLINE Barrier full(int stage) const { return {address_of(kStages) + 8 * stage}; }
  ISOBIT_INLINE Barrier empty(int stage) const { return full(kStages + stage); }
  ISOBIT_INLINE int steps() const { return ceil_quotient(problem_.channels(), Problem::kDepth); }
  // Tiles that share their weights run together.
  ISOBIT_INLINE int first_line(Index tile) const { return quotient(tile, down_) * kColumns; }
  ISOBIT_INLINE int first_row(Index tile) const { return (tile - quotient(tile, down_) * down_) * kRows; }

  ISOBIT_INLINE void advance(int& stage, u32& lap) const {
    if (++stage < kStages) return;
    stage = 0;
    lap ^= 1;
  }

  ISOBIT_INLINE void produce_rows(const TensorMap& a) const {
    int stage = 0;
    u32 lap = 0;
    wait_for_previous_kernel();
    for (Index tile = blockIdx.x; tile < tiles_; tile += gridDim.x) {
      const int row = first_row(tile);
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, advance(stage, lap)) {
        empty(stage).wait(lap ^ 1);
        full(stage).arrive_expecting(kRowBytes);
        load_box(address_of(stage) + kWeightBytes, a, full(stage), 0, row, step * kSlices);
      }
    }
  }

  // Until the first stage has been multiplied, requests go out no faster than the memory serves them. A queue of them
  // would delay the kernels that this one waits for.
  ISOBIT_INLINE void produce_weights(const TensorMap& b) const {
    u32 last = u32(clock()) - Problem::kPace, lap = 0;
    int stage = 0;
    for (Index tile = blockIdx.x; tile < tiles_; tile += gridDim.x) {
      const int line = first_line(tile);
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, advance(stage, lap)) {
        if (tile == blockIdx.x && step < kStages) {
          while (u32(clock()) - last < u32(Problem::kPace) && !empty(0).has_passed(0)) continue;
          last = u32(clock());
        }
        empty(stage).wait(lap ^ 1);
        full(stage).arrive_expecting(kWeightBytes);
        load_box_once(address_of(stage), b, full(stage), 0, line, step * kSlices);
      }
    }
  }

  ISOBIT_INLINE void multiply(float (&sums)[kSums], int stage, bool accumulate) const {
    const u64 weights = describe_tile<128>(address_of(stage)), rows = weights + kWeightBytes / 16;
    begin_products();
#pragma unroll
    for (int k = 0; k < 4 * kSlices; ++k) {
      multiply_tiles(typename Problem::Element(), sums, weights + k / 4 * kColumns * 8 + k % 4 * 2,
                     rows + k / 4 * kRows * 8 + k % 4 * 2, k > 0 || accumulate);
    }
    commit_products();
  }

  // Calls `use(i, row, column)` for each of a thread's sums. schedule/traits.hpp says which column a line holds.
  template <class Use>
  ISOBIT_INLINE void each_sum(int warp, Index tile, Use use) const {
    if (warp * 16 >= kColumns) return;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int line = first_line(tile) + warp * 16 + i / 2 % 2 * 8 + lane / 4;
      use(i, first_row(tile) + i / 4 * 8 + lane % 4 * 2 + i % 2, (line & ~30) + (line & 6) * 4 + (line & 24) / 4);
    }
  }

  ISOBIT_INLINE void consume(int warp) const {
    int stage = 0;
    u32 lap = 0;
    wait_for_previous_kernel();
    for (Index tile = blockIdx.x; tile < tiles_; tile += gridDim.x) {
      typename Problem::Fetched fetched[kSums];
      each_sum(warp, tile, [&](int i, Index row, Index column) {
        fetched[i] = problem_.fetch(0, smaller(row, problem_.rows() - 1), smaller(column, problem_.columns() - 1));
      });
      float sums[kSums];
      int previous = 0;
#pragma unroll 1
      for (int step = 0; step < steps(); ++step, advance(stage, lap)) {
        full(stage).wait(lap);
        multiply(sums, stage, step > 0);
        await_products<1>();
        if (step > 0) empty(previous).arrive_for_warp();
        previous = stage;
      }
      await_products<0>();
      empty(previous).arrive_for_warp();
      pin(sums);
      each_sum(warp, tile, [&](int i, Index row, Index column) {
        if (row < problem_.rows() && column < problem_.columns()) problem_.finish(0, row, column, fetched[i], &sums[i]);
      });
      __syncwarp();
    }
  }

  const Problem& problem_;
  Index down_, tiles_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem, const TensorMap& a, const TensorMap& b) {
  static_assert(Problem::kStages >= 2, "a stage is released after the next one has come");
  StreamedProduct<Problem>(problem).run(a, b);
}

}  // namespace isobit
