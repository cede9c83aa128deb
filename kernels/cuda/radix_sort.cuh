// One byte of a radix sort, from the lowest. A block takes a piece of a row. With kCounts it counts the byte's values.
// Otherwise it finds from all the counts where its items go, and moves them there tile by tile, in their order.
//
// Problem: Element, length(), wanted(), pieces(), kDescending, kDigit and kCounts.
#pragma once

#include "cuda/ranking.cuh"

namespace isobit {

template <class Problem>
class RadixPass {
 public:
  ISOBIT_INLINE explicit RadixPass(const Problem& problem)
      : problem_(problem), row_(quotient(Index(blockIdx.x), problem.pieces())) {
    const Index share = ceil_quotient(problem.length(), problem.pieces());
    piece_ = Index(blockIdx.x) - row_ * problem.pieces();
    begin_ = piece_ * share;
    end_ = smaller(begin_ + share, problem.length());
  }

  ISOBIT_INLINE void count() const {
    __shared__ u32 counts[kValues];
    if (threadIdx.x < kValues) counts[threadIdx.x] = 0;
    __syncthreads();
    for (Index first = begin_; first < end_; first += kTile) {
      const Array<Item, kTurns> items = load(first);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (first + place_in_tile(turn) < end_) atomicAdd(&counts[digit_of(items[turn])], 1U);
      }
    }
    __syncthreads();
    if (threadIdx.x < kValues) counts_of(piece_)[threadIdx.x] = counts[threadIdx.x];
  }

  // Each of the first kValues threads keeps the books for one value of the digit.
  ISOBIT_INLINE void move() const {
    __shared__ Item staged[kTile];
    __shared__ u16 by_warp[kWarps][kValues];
    __shared__ u32 starts[kValues], shifts[kValues];
    const int thread = threadIdx.x, warp = thread / 32;
    u32 next = first_place();
    for (Index first = begin_; first < end_; first += kTile) {
      const Array<Item, kTurns> items = load(first);
      const Array<int, kTurns> ranks = rank_in_warp(items, by_warp[warp]);
      __syncthreads();
      u32 total = 0;
      for (int other = 0; thread < kValues && other < kWarps; ++other) {
        const u32 count = by_warp[other][thread];
        by_warp[other][thread] = u16(total);
        total += count;
      }
      const u32 start = sum_before(total);
      if (thread < kValues) {
        starts[thread] = start;
        shifts[thread] = next - start;
        next += total;
      }
      __syncthreads();
      // Sorting the tile first makes neighbours write next to each other.
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const u32 digit = digit_of(items[turn]);
        staged[starts[digit] + by_warp[warp][digit] + ranks[turn]] = items[turn];
      }
      __syncthreads();
      for (int i = thread; i < smaller(kTile, end_ - first); i += kThreads)
        store(Index(shifts[digit_of(staged[i])] + u32(i)), staged[i]);
    }
  }

 private:
  using Element = typename Problem::Element;
  using Item = Ranked<KeyOf<Element>>;
  static constexpr int kValues = 256, kThreads = Problem::kThreads, kWarps = kThreads / 32;
  static constexpr int kTurns = 64 / sizeof(Item), kTile = kTurns * kThreads;
  static_assert(kThreads >= kValues && kTile <= 0xffff);

  static ISOBIT_INLINE u32 digit_of(const Item& item) { return u32(item.key >> 8 * Problem::kDigit) % kValues; }
  static ISOBIT_INLINE int place_in_tile(int turn) {
    return (threadIdx.x / 32 * kTurns + turn) * 32 + threadIdx.x % 32;
  }

  ISOBIT_INLINE u32* counts_of(Index piece) const {
    return static_cast<u32*>(problem_.buffers[1]) + (row_ * problem_.pieces() + piece) * kValues;
  }

  // Beyond the piece are items that stay last.
  ISOBIT_INLINE Array<Item, kTurns> load(Index first) const {
    Array<Item, kTurns> items;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Index at = smaller(first + place_in_tile(turn), end_ - 1);
      if constexpr (Problem::kDigit == 0) {
        items[turn] = ranked_element(problem_, row_, at);
      } else {
        items[turn] = static_cast<const Item*>(problem_.buffers[0])[row_ * problem_.length() + at];
      }
      if (first + place_in_tile(turn) >= end_) items[turn] = Item::none();
    }
    return items;
  }

  ISOBIT_INLINE void store(Index place, const Item& item) const {
    if constexpr (Problem::kDigit + 1 < sizeof(typename Element::Stored)) {
      static_cast<Item*>(problem_.buffers[2])[row_ * problem_.length() + place] = item;
    } else if (place < problem_.wanted()) {
      static_cast<i64*>(problem_.buffers[2])[row_ * problem_.wanted() + place] = item.position;
    }
  }

  // Of the piece's first item whose digit is this thread's number.
  ISOBIT_INLINE u32 first_place() const {
    u32 earlier = 0, all = 0;
    if (threadIdx.x < kValues) {
#pragma unroll 16
      for (Index piece = 0; piece < problem_.pieces(); ++piece) {
        const u32 count = counts_of(piece)[threadIdx.x];
        earlier += piece < piece_ ? count : 0;
        all += count;
      }
    }
    return sum_before(all) + earlier;
  }

  // How many earlier items of the warp have the same digit. `counts` gets the totals.
  static ISOBIT_INLINE Array<int, kTurns> rank_in_warp(const Array<Item, kTurns>& items, u16* counts) {
    const int lane = threadIdx.x % 32;
    for (int value = lane; value < kValues; value += 32) counts[value] = 0;
    Array<int, kTurns> ranks;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const u32 digit = digit_of(items[turn]);
      u32 alike = ~0U;
#pragma unroll
      for (int bit = 1; bit < kValues; bit *= 2) {
        const u32 set = __ballot_sync(~0U, (digit & bit) != 0);
        alike &= (digit & bit) != 0 ? set : ~set;
      }
      __syncwarp();
      ranks[turn] = counts[digit] + __popc(alike & ((1U << lane) - 1));
      __syncwarp();
      if (alike >> lane == 1) counts[digit] = u16(ranks[turn] + 1);
    }
    return ranks;
  }

  // The sum of the earlier threads' values. A barrier must lie between two calls.
  static ISOBIT_INLINE u32 sum_before(u32 value) {
    __shared__ u32 warp_totals[kWarps];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 sum = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 earlier = __shfl_up_sync(~0U, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    if (lane == 31) warp_totals[warp] = sum;
    __syncthreads();
    for (int other = 0; other < warp; ++other) sum += warp_totals[other];
    return sum - value;
  }

  const Problem& problem_;
  Index row_, piece_, begin_, end_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  const RadixPass<Problem> pass(problem);
  admit_next_kernel();
  wait_for_previous_kernel();
  if constexpr (Problem::kCounts) {
    pass.count();
  } else {
    pass.move();
  }
}

}  // namespace isobit
