// A product by wgmma: the same chain as product_mma.cuh, at Hopper's full rate. In float8 each slice is a chain.
//
// Blocks are persistent. Two threads, one per operand, keep a ring of stages filled through TMA, running ahead into
// the next tile. A stage has kSlices slices, each with kDepth channels of one tap: kBoxes boxes of rows, then the
// weights. With fewer boxes than slices, a stage is a row of the filter, whose taps read the same pixels kTapDistance
// rows apart. A team of warpgroups multiplies a tile; with two teams, one finishes its tile while the other multiplies
// the next. The blocks of a cluster take tiles one above the other, and each fetches its share of the weights for all.
//
// If kKeptSlices is not 0, it is all of them: a block then stays in one column of tiles, and loads its weights once.
//
// Problem: that of tiles.cuh, with those constants, kTeams, kCluster, kLendRegisters, and kLastDepth, the terms of a
// tap's last slice that are not all zeros.
#pragma once

#include "cuda/tiles.cuh"
#include "cuda/tma.cuh"
#include "cuda/wgmma.cuh"

namespace isobit {

template <class Problem>
class HopperProduct {
 public:
  ISOBIT_INLINE HopperProduct(const Problem& problem)
      : problem_(problem),
        memory_(shared_address(dynamic_shared_memory())),
        rank_(blockIdx.x % kCluster),
        chunks_(ceil_quotient(problem.channels(), kDepth)),
        tiles_(problem.batch() * ceil_quotient(problem.rows(), kRows * kCluster) *
               ceil_quotient(problem.columns(), kColumns)) {}

  ISOBIT_INLINE void run(const TensorMap& a, const TensorMap& b) const {
    const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    // NVRTC 12.4 gets the address of `condition ? a : b` wrong.
    if (warp == kConsumerWarps && elect_one()) prefetch(a);
    if (warp == kConsumerWarps + 1 && elect_one()) prefetch(b);
    if (threadIdx.x < kStages) {
      full(threadIdx.x).initialise(kKeeps ? 1 : 2);
      if (kKeeps && threadIdx.x == 0) kept().initialise(1);
      empty(threadIdx.x).initialise(kTeamWarps * kCluster);
      publish_barriers();
    }
    __syncthreads();
    if (kCluster > 1) synchronise_cluster();
    admit_next_kernel();
    if (kKeeps && first_tile() >= tile_stride()) return wait_for_previous_kernel();

    if (warp >= kConsumerWarps) {
      if (Problem::kLendRegisters)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kConsumerWarps == 8 ? 40 : 32));
      if (warp == kConsumerWarps && elect_one()) produce_rows(a);
      if (warp == kConsumerWarps + 1 && elect_one()) kKeeps ? keep_weights(b) : produce_weights(b);
    } else {
      if (Problem::kLendRegisters)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerWarps == 8 ? 232 : 112));
      consume(warp / kTeamWarps, warp % kTeamWarps);
    }
  }

 private:
  static constexpr int kRows = Problem::kRows, kColumns = Problem::kColumns, kDepth = Problem::kDepth;
  static constexpr int kStages = Problem::kStages, kCluster = Problem::kCluster, kTeams = Problem::kTeams;
  // A tile may have 16 or 32 rows instead of an instruction's 64, to spread a small product over more multiprocessors.
  // The other rows then multiply whatever follows, and their sums are dropped.
  static constexpr int kSlabs = (Problem::kOwnRows + 63) / 64;
  static constexpr int kOwnColumns = Problem::kOwnColumns, kOwnersDown = kRows / Problem::kOwnRows;
  static constexpr int kTeamWarps = kOwnersDown * (kColumns / kOwnColumns) * 4, kConsumerWarps = kTeams * kTeamWarps;
  static constexpr int kStep = kInstructionDepth<Problem>, kRowBytes = kDepth / kStep * 32;
  static constexpr bool kHasChains = is_same<typename Problem::Element, Float8>;
  static constexpr int kSlices = Problem::kSlices, kBoxes = Problem::kBoxes;
  static constexpr int kBoxRows = kRows + (kSlices / kBoxes - 1) * Problem::kTapDistance;
  // The swizzle follows from addresses and repeats after 8 rows. So a box starts at such a multiple, and a tap
  // anywhere.
  static constexpr int kBoxBytes = (kBoxRows + 7) / 8 * 8 * kRowBytes, kWeightBytes = kColumns * kRowBytes;
  static constexpr bool kKeeps = Problem::kKeptSlices > 0;
  static constexpr int kStageBytes = kBoxes * kBoxBytes + (kKeeps ? 0 : kSlices * kWeightBytes);
  static constexpr int kKeptBytes = Problem::kKeptSlices * kWeightBytes;
  using Sums = typename Problem::Sum[kSlabs][kOwnColumns / 2];

  static_assert(kStages * (kStageBytes + 16) + (kKeeps ? kKeptBytes + 8 : 0) <= Problem::kSharedBytes,
                "the stages, two barriers for each, and the kept weights with theirs");
  static_assert(!kKeeps || (kCluster == 1 && Problem::kBand == 0));
  static_assert((kStages - 1) * kStageBytes + (kBoxes - 1) * kBoxBytes + 64 * kRowBytes <= Problem::kSharedBytes,
                "an instruction reads 64 rows");
  static_assert(Problem::kThreads == (kConsumerWarps + (Problem::kLendRegisters ? 4 : 2)) * 32);
  static_assert(!Problem::kLendRegisters || kConsumerWarps == 8 || kConsumerWarps == 16,
                "registers are counted for these");
  static_assert(kSlices % kBoxes == 0 && (kBoxRows == kRows || Problem::kRank > 0) && kBoxRows <= 1024);
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128, "a row is one swizzle wide");
  static_assert(!kHasChains || kSlices == 1);
  static_assert(kOwnColumns % 32 == 0 && kOwnColumns <= 256 && kRows <= 256 && kTeams <= 2 && kStages >= 2);

  // A stage of the ring, and the parity of the lap.
  struct Cursor {
    int stage = 0;
    u32 lap = 0;

    ISOBIT_INLINE void advance() {
      if (++stage < kStages) return;
      stage = 0;
      lap ^= 1;
    }
    ISOBIT_INLINE void skip(int count) {
      lap ^= u32(stage + count) / kStages & 1;
      stage = u32(stage + count) % kStages;
    }
  };

  ISOBIT_INLINE u32 stage_address(int stage) const { return memory_ + stage * kStageBytes; }
  ISOBIT_INLINE Barrier full(int stage) const { return {stage_address(kStages) + kKeptBytes + 8 * stage}; }
  ISOBIT_INLINE Barrier empty(int stage) const { return full(kStages + stage); }
  ISOBIT_INLINE Barrier kept() const { return full(2 * kStages); }

  ISOBIT_INLINE int steps() const { return Problem::kTaps * chunks_ / kSlices; }
  ISOBIT_INLINE Index first_tile() const { return blockIdx.x / kCluster; }
  ISOBIT_INLINE Index tile_stride() const {
    const Index together = kKeeps ? ceil_quotient(problem_.columns(), kColumns) : 1;
    return quotient(Index(gridDim.x / kCluster), together) * together;
  }

  ISOBIT_INLINE TileOrigin origin_of(Index tile) const {
    TileOrigin origin = tile_origin<kRows * kCluster, kColumns>(problem_, tile);
    origin.row += rank_ * kRows;
    return origin;
  }

  ISOBIT_INLINE Index packed_rows() const { return ceil_quotient(problem_.columns(), 32) * 32; }

  // Calls `load(tap, channel, address, barrier)` for the first kCount slices of a tile's stages, as they come free.
  template <int kCount, int kPitch, class Load>
  ISOBIT_INLINE void fill(Cursor& cursor, int bytes, Load load) const {
#pragma unroll 1
    for (int step = 0; step < steps(); ++step, cursor.advance()) {
      empty(cursor.stage).wait(cursor.lap ^ 1);
      full(cursor.stage).arrive_expecting(kCount * bytes);
#pragma unroll
      for (int slice = 0; slice < kCount; ++slice) {
        const int number = step * kSlices + slice;
        const int tap = Problem::kTaps == 1 ? 0 : quotient(number, chunks_);
        load(tap, (number - tap * chunks_) * kDepth, stage_address(cursor.stage) + slice * kPitch, full(cursor.stage));
      }
    }
  }

  // Constant weights do not depend on the kernel before, so they load while it runs.
  ISOBIT_INLINE void produce_weights(const TensorMap& b) const {
    constexpr int kShare = kColumns / kCluster;
    if (!Problem::kConstantWeights) wait_for_previous_kernel();
    Cursor cursor;
    for (Index tile = first_tile(); tile < tiles_; tile += tile_stride()) {
      const TileOrigin origin = origin_of(tile);
      const Index first = origin.batch * packed_rows() + origin.column;
      if (steps() > kStages && origin.row == 0 && tile == first_tile()) {
        const Index depth = Problem::kTaps * ceil_quotient(problem_.channels(), kStep) * kStep;
        prefetch(problem_.b() + first * depth, 32 / kStep * smaller(kColumns, packed_rows() - origin.column) * depth);
      }
      fill<kSlices, kWeightBytes>(cursor, kWeightBytes, [&](int tap, int channel, u32 slice, Barrier barrier) {
        const u32 target = slice + kBoxes * kBoxBytes + rank_ * kShare * kRowBytes;
        if constexpr (kCluster == 1) {
          load_box(target, b, barrier, channel, tap, first);
        } else {
          broadcast_box<kCluster>(target, b, barrier, channel, tap, first + rank_ * kShare);
        }
      });
    }
    // A block must not leave while another's signals are still on their way to its barriers.
    for (int i = 0; kCluster > 1 && i < kStages; ++i, cursor.advance()) empty(cursor.stage).wait(cursor.lap ^ 1);
  }

  ISOBIT_INLINE void keep_weights(const TensorMap& b) const {
    if (!Problem::kConstantWeights) wait_for_previous_kernel();
    kept().arrive_expecting(kKeptBytes);
#pragma unroll 1
    for (int slice = 0; slice < Problem::kKeptSlices; ++slice) {
      load_box(stage_address(kStages) + slice * kWeightBytes, b, kept(), slice % chunks_ * kDepth, slice / chunks_,
               origin_of(first_tile()).column);
    }
  }

  ISOBIT_INLINE void produce_rows(const TensorMap& a) const {
    Cursor cursor;
    for (Index tile = first_tile(); tile < tiles_; tile += tile_stride()) {
      const TileOrigin origin = origin_of(tile);
      // A block whose rows lie past the end still takes part, to fetch weights for its cluster.
      const Index row = smaller(origin.row, problem_.rows() - 1);
      const auto pixel = problem_.pixel(0, row);
      fill<kBoxes, kBoxBytes>(cursor, kBoxRows * kRowBytes, [&](int tap, int channel, u32 slice, Barrier barrier) {
        const auto distance = problem_.tap_distance(tap);
        // As late as can be, so that the first load is ready to go. Waiting again costs nothing.
        wait_for_previous_kernel();
        if constexpr (Problem::kRank == 0) {
          load_box(slice, a, barrier, channel, row, origin.batch);
        } else {
          load_pixels<Problem::kRank>(slice, a, barrier, channel, pixel.image + origin.batch, pixel.at, distance.items);
        }
      });
    }
  }

  ISOBIT_INLINE void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if (kCluster == 1 && lane == 0) empty(stage).arrive();
    if (kCluster > 1 && lane < kCluster) empty(stage).arrive_in_block(lane);
  }

  // The teams take turns at the ring, since a barrier's parity cannot tell laps that are two apart.
  static ISOBIT_INLINE void await_turn(int team) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kConsumerWarps * 32) : "memory");
  }
  static ISOBIT_INLINE void give_turn(int team) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + team), "n"(kConsumerWarps * 32) : "memory");
  }

  // With kEndsTaps, the stage is a tap's last slice or holds whole taps. A last slice has only kLastDepth terms.
  template <bool kEndsTaps>
  ISOBIT_INLINE void multiply(Sums& sums, u64 boxes, u64 b, bool accumulate) const {
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice, b += kWeightBytes / 16) {
      const u64 a = boxes + (slice % kBoxes * kBoxBytes + slice / kBoxes * Problem::kTapDistance * kRowBytes) / 16;
      const bool is_short = kEndsTaps && (kSlices == 1 || (slice + 1) % chunks_ == 0);
#pragma unroll
      for (int k = 0; k < kDepth / kStep; ++k) {
        if (is_short && kStep * k >= Problem::kLastDepth) continue;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          multiply_tiles(typename Problem::Element(), sums[slab], a + slab * 4 * kRowBytes + 2 * k, b + 2 * k,
                         slice > 0 || k > 0 || accumulate);
        }
      }
    }
    commit_products();
  }

  // One slab at a time, so that only one chain needs registers. Another warpgroup multiplies while this one adds.
  ISOBIT_INLINE void add_chains(Sums& totals, u64 a, u64 b, int stage) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      float chain[kOwnColumns / 2];
      begin_products();
#pragma unroll
      for (int k = 0; k < kDepth / kStep; ++k)
        multiply_tiles(Float8(), chain, a + slab * 4 * kRowBytes + 2 * k, b + 2 * k, k > 0);
      commit_products();
      await_products<0>();
      pin(chain);
      if (slab == kSlabs - 1) release(stage);
#pragma unroll
      for (int i = 0; i < kOwnColumns / 2; ++i) totals[slab][i] += chain[i];
    }
  }

  static ISOBIT_INLINE void clear(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kSlabs * kOwnColumns / 2; ++i) sums[i / (kOwnColumns / 2)][i % (kOwnColumns / 2)] = 0;
  }

  ISOBIT_INLINE void consume(int team, int warp) const {
    const int own_row = warp / 4 % kOwnersDown * Problem::kOwnRows;
    const int own_column = kOwnColumns == kColumns ? 0 : warp / 4 / kOwnersDown * kOwnColumns;
    const u64 a = describe_tile<kRowBytes>(stage_address(0) + own_row * kRowBytes);
    const u64 b = describe_tile<kRowBytes>((kKeeps ? stage_address(kStages) : stage_address(0) + kBoxes * kBoxBytes) +
                                           own_column * kRowBytes);
    Cursor cursor;
    cursor.skip(team * steps());
    wait_for_previous_kernel();
    if (kKeeps) kept().wait(0);
    for (Index tile = first_tile() + team * tile_stride(); tile < tiles_; tile += kTeams * tile_stride()) {
      TileOrigin origin = origin_of(tile);
      origin.row += own_row + warp % 4 * 16;
      origin.column += own_column;
      FragmentEpilogue<Problem, kSlabs, 64, kOwnColumns> epilogue(problem_, origin);
      const bool has_rows = kRows >= 64 || warp % 4 * 16 < kRows;
      if (has_rows) epilogue.start();

      if (kTeams > 1 && tile != first_tile()) await_turn(team);
      Sums sums;
      // NVRTC 12 waits after each instruction if its accumulators start undefined.
      if (kHasChains || __CUDACC_VER_MAJOR__ < 13) clear(sums);
      int previous = 0;
#pragma unroll 1
      for (int step = 0, chunk = 0; step < steps(); ++step, cursor.advance()) {
        const u32 offset = cursor.stage * (kStageBytes / 16);
        const u64 weights = b + (kKeeps ? step * (kSlices * kWeightBytes / 16) : offset);
        full(cursor.stage).wait(cursor.lap);
        if constexpr (kHasChains) {
          add_chains(sums, a + offset, weights, cursor.stage);
          continue;
        }
        if (Problem::kLastDepth < kDepth && (kSlices > 1 || ++chunk == chunks_)) {
          multiply<true>(sums, a + offset, weights, step > 0);
          chunk = 0;
        } else {
          multiply<false>(sums, a + offset, weights, step > 0);
        }
        await_products<1>();
        if (step > 0) release(previous);
        previous = cursor.stage;
      }
      if (kTeams > 1 && tile + tile_stride() < tiles_) give_turn(1 - team);
      if constexpr (!kHasChains) {
        await_products<0>();
        release(previous);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) pin(sums[slab]);
      }
      if (kTeams > 1) cursor.skip(steps());
      if (has_rows) epilogue.finish(sums);
    }
  }

  const Problem& problem_;
  u32 memory_;
  int rank_, chunks_;
  Index tiles_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem, const TensorMap& a, const TensorMap& b) {
  HopperProduct<Problem>(problem).run(a, b);
}

}  // namespace isobit
