// How a product's result is divided among blocks, and how tensor cores' accumulators reach the epilogue.
//
// Every product's Problem has:
//   kRows, kColumns, kDepth       a block's tile of the result, and the terms of one k-block
//   kOwnRows, kOwnColumns         the part of the tile that one thread, warp or warpgroup owns
//   kStages                       the k-blocks in the pipeline
//   kBand                         the tiles across a band, or 0
//   batch(), rows(), columns(), channels(), kTaps, kRank
//   Element, a(), b(), kConstantWeights
//   Instruction, Sum              on tensor cores: what selects their instruction, and the accumulators' type
//   pixel(batch, row), tap_offset(tap), tap_distance(tap), inside(pixel, tap)    where a row's terms lie
//   Fetched, fetch(batch, row, vector), finish(batch, row, vector, fetched, sums), kFetchAhead    the epilogue
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// The terms that one instruction of a tensor core takes: 32 bytes of each row.
template <class Problem>
constexpr int kInstructionDepth = 32 / sizeof(typename Problem::Element::Stored);

struct TileOrigin {
  Index batch, row, column;
};

// Columns come fastest, so that blocks which run together read the same rows. Where the weights outgrow the cache, the
// result is cut into bands of columns, and each band is finished before the next starts.
template <int kRows, int kColumns, class Problem>
ISOBIT_INLINE TileOrigin tile_origin(const Problem& problem, Index tile) {
  const Index across = ceil_quotient(problem.columns(), kColumns);
  const Index down = ceil_quotient(problem.rows(), kRows);
  if constexpr (Problem::kBand > 0) {
    const Index batch = problem.batch() == 1 ? 0 : quotient(tile, across * down);
    const Index first = quotient(tile - batch * across * down, Problem::kBand * down) * Problem::kBand;
    const Index place = tile - (batch * across + first) * down, width = smaller(across - first, Problem::kBand);
    const Index row = quotient(place, width);
    return {batch, row * kRows, (first + place - row * width) * kColumns};
  }
  const Index stripe = quotient(tile, across);
  const Index batch = problem.batch() == 1 ? 0 : quotient(stripe, down);
  return {batch, (stripe - batch * down) * kRows, (tile - stripe * across) * kColumns};
}

// A warp's accumulators: kSlabs slabs of 16 rows, kSlabStride rows apart, by kGroups groups of 32 columns. Because of
// how the weights' rows are packed, a thread has 8 adjacent columns of each group, in two rows of each slab.
//
// What the epilogue reads is fetched Problem::kFetchAhead groups before it is needed. If kColumnsAhead is less, what
// all rows share is fetched again at that distance, and the compiler drops its earlier loads.
template <class Problem, int kSlabs, int kSlabStride, int kColumns>
class FragmentEpilogue {
 public:
  ISOBIT_INLINE FragmentEpilogue(const Problem& problem, TileOrigin warp)
      : problem_(problem),
        batch_(warp.batch),
        row_(warp.row + threadIdx.x % 32 / 4),
        vector_(warp.column / kLanes + threadIdx.x % 4) {}

  ISOBIT_INLINE void start() {
#pragma unroll
    for (int group = 0; group < kAhead; ++group) fetch(group);
  }

  template <class Sum>
  ISOBIT_INLINE void finish(const Sum (&sums)[kSlabs][kColumns / 2]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int line = 0; line < 2 * kSlabs; ++line) {
        Sum values[kLanes];
#pragma unroll
        for (int i = 0; i < kLanes; ++i)
          values[i] = sums[line / 2][group * 2 * kLanes + i / 2 * 4 + line % 2 * 2 + i % 2];
        if (row(line) < problem_.rows() && vector(group) < vectors()) {
          problem_.finish(batch_, row(line), vector(group), fetched_[group % kAhead][line], values);
        }
      }
      if (group + kAhead < kGroups) fetch(group + kAhead);
      if (Problem::kColumnsAhead < kAhead && group + Problem::kColumnsAhead < kGroups)
        fetch_columns(group + Problem::kColumnsAhead);
    }
  }

 private:
  static constexpr int kLanes = Problem::kLanes, kGroups = kColumns / 4 / kLanes;
  static constexpr int kAhead = Problem::kFetchAhead < kGroups ? Problem::kFetchAhead : kGroups;

  ISOBIT_INLINE Index row(int line) const { return row_ + line / 2 * kSlabStride + line % 2 * 8; }
  ISOBIT_INLINE Index vector(int group) const { return vector_ + group * 4; }
  ISOBIT_INLINE Index vectors() const { return ceil_quotient(problem_.columns(), kLanes); }

  // Clamping instead of branching lets the compiler fetch a bias once for all rows.
  ISOBIT_INLINE void fetch(int group) {
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line) {
      fetched_[group % kAhead][line] =
          problem_.fetch(batch_, smaller(row(line), problem_.rows() - 1), smaller(vector(group), vectors() - 1));
    }
  }

  ISOBIT_INLINE void fetch_columns(int group) {
#pragma unroll
    for (int line = 0; line < 2 * kSlabs; ++line)
      problem_.fetch_columns(batch_, smaller(vector(group), vectors() - 1), fetched_[group % kAhead][line]);
  }

  const Problem& problem_;
  Index batch_, row_, vector_;
  typename Problem::Fetched fetched_[kAhead][2 * kSlabs];
};

}  // namespace isobit
