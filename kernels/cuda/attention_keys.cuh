// Which blocks of keys a tile of queries meets.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// Some adjacent queries of one batch entry, and some columns of their result.
struct QueryTile {
  Index batch, row, column;
};

// For a kernel with one block for each tile. Under a causal mask the last queries take longest, so they start first.
template <int kRows, class Problem>
ISOBIT_INLINE QueryTile tile_of_block(const Problem& problem) {
  const Index down = ceil_quotient(problem.rows(), kRows), across = ceil_quotient(problem.columns(), Problem::kWidth);
  const Index stripe = quotient(Index(blockIdx.x), down), place = blockIdx.x - stripe * down;
  const Index batch = quotient(stripe, across);
  return {batch, (Problem::kSurveyed ? down - 1 - place : place) * kRows, (stripe - batch * across) * Problem::kWidth};
}

// A sample without a visible key has its first one past the end.
template <class Problem>
ISOBIT_INLINE Index first_key_of(const Problem& problem, Index batch) {
  const i64 first = problem.first_key(batch);
  return first > 0 && first < problem.keys() ? Index(first) : 0;
}

struct KeyBlock {
  // Blocks are counted from the sample's first key, so the first one may start before key 0.
  Index first;
  // All its keys exist, and all have a bias of 0 for every query of the tile.
  bool plain;
  bool opens_segment, last;
};

// Gives a tile's blocks in ascending order, without those that the survey shows to be wholly masked. There is always
// one. With a survey, the lanes of a warp must call it together: each looks up one of the next 32 blocks.
template <class Problem, int kRows>
class KeyWalk {
 public:
  ISOBIT_INLINE KeyWalk(const Problem& problem, QueryTile tile) : problem_(problem), tile_(tile) {
    const Index first_key = first_key_of(problem, tile.batch);
    blocks_before_ = ceil_quotient(first_key, kKeys);
    start_ = problem.keys() == 0 ? -kKeys : first_key - blocks_before_ * kKeys;
    count_ = ceil_quotient(problem.keys() - start_, kKeys);
    if (Problem::kSurveyed && !seek()) {
      base_ = 0;
      wanted_ = 1;
      biased_ = 1;
      count_ = 1;
    }
  }

  ISOBIT_INLINE KeyBlock next() {
    int number = base_;
    bool biased = Problem::kBiased, last;
    if constexpr (Problem::kSurveyed) {
      const int lane = __ffs(wanted_) - 1;
      number += lane;
      biased = biased_ >> lane & 1;
      wanted_ &= wanted_ - 1;
      last = !seek();
    } else {
      last = ++base_ >= count_;
    }
    bool opens_segment = false;
    if constexpr (Problem::kSegmentBlocks > 0) {
      const int segment = quotient(i32(larger(number - blocks_before_, 0)), Problem::kSegmentBlocks);
      opens_segment = segment_ >= 0 && segment != segment_;
      segment_ = segment;
    }
    const Index first = start_ + Index(number) * kKeys;
    return {first, !biased && is_whole(problem_, first), opens_segment, last};
  }

  static ISOBIT_INLINE bool is_whole(const Problem& problem, Index first) {
    return Problem::kWholeBlocks || (first >= 0 && first + kKeys <= problem.keys());
  }

 private:
  static constexpr int kKeys = Problem::kKeyBlock, kCell = Problem::kSurveyCell;

  ISOBIT_INLINE bool seek() {
    while (wanted_ == 0) {
      base_ += 32;
      if (base_ >= count_) return false;
      const int number = base_ + threadIdx.x % 32;
      const u32 found = number < count_ ? survey(start_ + Index(number) * kKeys) : 0;
      wanted_ = __ballot_sync(~0U, found & Problem::kSomeVisible);
      biased_ = __ballot_sync(~0U, found & Problem::kSomeBiased);
    }
    return true;
  }

  // Reads a cell twice rather than branch, so that all loads are in flight at once.
  ISOBIT_INLINE u32 survey(Index first) const {
    const Index last_row = smaller(tile_.row + kRows, problem_.rows()) - 1;
    const Index last_key = smaller(first + kKeys, problem_.keys()) - 1;
    u32 found = 0;
    if (last_key < 0) return found;
#pragma unroll
    for (int down = 0; down < kRows + kCell - 1; down += kCell) {
#pragma unroll
      for (int across = 0; across < kKeys + (Problem::kShifted ? kCell : 0); across += kCell) {
        found |= problem_.survey(tile_.batch, quotient(smaller(tile_.row + down, last_row), Index(kCell)),
                                 quotient(larger(smaller(first + across, last_key), 0), Index(kCell)));
      }
    }
    return found;
  }

  const Problem& problem_;
  QueryTile tile_;
  Index start_;
  int blocks_before_, count_, base_ = Problem::kSurveyed ? -32 : 0, segment_ = -1;
  u32 wanted_ = 0, biased_ = 0;
};

}  // namespace isobit
