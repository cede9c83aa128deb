// A team of threads reduces each row as a balanced tree. The threads of a warp that share a row form a squad and take
// adjacent steps. Each squad takes an aligned run of steps whose length is a power of two. That is a whole subtree, so
// the size of the team cannot change a bit.
//
// Problem: rows(), steps(), compute(team), and the constants that Team reads. With kSinglePass, kUnrolled turns of each
// thread cover a row.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// A step takes a vector: of kAlong adjacent positions in one row, or of one position in kAcross adjacent rows.
template <class Config>
class Team {
 public:
  static constexpr int kSize = Config::kTeam;
  static constexpr int kTeams = Config::kThreads / kSize;
  static constexpr int kAlong = Config::kAlong;
  static constexpr int kAcross = Config::kAcross;
  static constexpr int kUnrolled = Config::kUnrolled;
  // The distance between the threads of a team, chosen so that a warp reads adjacent memory.
  static constexpr int kSpacing = Config::kAdjacentPositions ? 1 : kTeams;

  static constexpr int kSquad = kSpacing != 1 ? 1 : kSize < 32 ? kSize : 32;

  static_assert((kSize & (kSize - 1)) == 0 && (kAlong & (kAlong - 1)) == 0 && (kUnrolled & (kUnrolled - 1)) == 0,
                "only powers of two are whole subtrees");
  static_assert(kTeams * kSize == Config::kThreads && Config::kThreads % 32 == 0 && (kAlong == 1 || kAcross == 1));
  static_assert(kSize == 1 || kSpacing * kSize <= 32 ||
                    2 * Config::kThreads * kAcross * sizeof(i64) <= Config::kSharedBytes,
                "an exchange between warps passes through shared memory");

  ISOBIT_INLINE Team(Index rows, Index steps) : steps_(steps), member_(threadIdx.x / kSpacing % kSize) {
    const Index row = Index(blockIdx.x) * kTeams + (kSpacing == 1 ? threadIdx.x / kSize : threadIdx.x % kTeams);
    active_ = row < rows;
    row_ = smaller(row, rows - 1);
    while (!Config::kSinglePass && run_ * kSize < steps) run_ *= 2;
  }

  ISOBIT_INLINE Index row() const { return row_; }
  ISOBIT_INLINE bool leads() const { return active_ && member_ == 0; }

  // `terms(step, values)` fills one vector. Every thread of the team gets the totals.
  template <class T, class Combine, class Terms>
  ISOBIT_INLINE Array<T, kAcross> reduce(T identity, Combine combine, Terms terms) {
    using Totals = Array<T, kAcross>;
    const auto merge = [&](Totals a, const Totals& b) {
#pragma unroll
      for (int i = 0; i < kAcross; ++i) a[i] = combine(a[i], b[i]);
      return a;
    };
    const auto leaf = [&](Index turn) {
      const Index step = step_of(turn);
      T values[kAlong * kAcross];
      // Reading the last step again, rather than branching, keeps all of a thread's loads in flight together.
      if (steps_ > 0) terms(smaller(step, steps_ - 1), values);
#pragma unroll
      for (int width = 1; width < kAlong; width *= 2) {
#pragma unroll
        for (int i = 0; i < kAlong; i += 2 * width) values[i] = combine(values[i], values[i + width]);
      }
      Totals totals;
#pragma unroll
      for (int i = 0; i < kAcross; ++i) totals[i] = step < steps_ ? values[i] : identity;
      if (kSquad == kSize && turn * kSquad >= steps_) return totals;
#pragma unroll
      for (int distance = 1; distance < kSquad; distance *= 2) totals = merge(totals, exchange(totals, distance));
      return totals;
    };

    Totals totals = subtree<kUnrolled>(0, leaf, merge);
    if constexpr (!Config::kSinglePass) {
      Totals unfinished[32];
      int depth = 0;
      for (Index done = 1; done * kUnrolled < run_; ++done) {
        unfinished[depth++] = totals;
        totals = subtree<kUnrolled>(done * kUnrolled, leaf, merge);
        for (Index carry = done; (carry & 1) != 0; carry >>= 1) totals = merge(unfinished[--depth], totals);
      }
    }
#pragma unroll
    for (int distance = kSpacing * kSquad; distance < kSpacing * kSize; distance *= 2)
      totals = merge(totals, exchange(totals, distance));
#pragma unroll
    for (int i = 0; i < kAcross; ++i) totals[i] = combine(totals[i], identity);
    return totals;
  }

  // What the stores at each position read. In a single pass it is fetched before the reductions, not after them.
  template <class Fetch>
  ISOBIT_INLINE auto fetch_early(Fetch fetch) const {
    Array<decltype(fetch(0)), kUnrolled> fetched;
#pragma unroll
    for (int turn = 0; turn < kUnrolled; ++turn) {
      if (Config::kFetchEarly && steps_ > 0) fetched[turn] = fetch(smaller(step_of(turn), steps_ - 1));
    }
    return fetched;
  }

  template <class Fetched, class Fetch, class Finish>
  ISOBIT_INLINE void for_each_step(const Fetched& early, Fetch fetch, Finish finish) const {
#pragma unroll kUnrolled
    for (Index turn = 0; turn < run_; ++turn) {
      const Index step = smaller(step_of(turn), steps_ - 1);
      if (!active_ || step_of(turn) >= steps_) continue;
      if constexpr (Config::kFetchEarly) {
        finish(step, early[turn]);
      } else {
        finish(step, fetch(step));
      }
    }
  }

 private:
  ISOBIT_INLINE Index step_of(Index turn) const {
    return (kSquad == kSize ? turn : member_ / kSquad * run_ + turn) * kSquad + member_ % kSquad;
  }

  template <int kCount, class Leaf, class Merge>
  static ISOBIT_INLINE auto subtree(Index first, const Leaf& leaf, const Merge& merge) {
    if constexpr (kCount == 1) {
      return leaf(first);
    } else {
      const auto left = subtree<kCount / 2>(first, leaf, merge);
      return merge(left, subtree<kCount / 2>(first + kCount / 2, leaf, merge));
    }
  }

  // The values of the thread whose number differs from this one's in the bit `distance`.
  template <class T>
  ISOBIT_INLINE Array<T, kAcross> exchange(Array<T, kAcross> values, int distance) {
    if (distance < 32) {
#pragma unroll
      for (int i = 0; i < kAcross; ++i) values[i] = __shfl_xor_sync(~0U, values[i], distance);
      return values;
    }
    // Two halves in turn, so that one barrier per exchange is enough.
    half_ ^= 1;
    T* memory = reinterpret_cast<T*>(dynamic_shared_memory() + half_ * Config::kThreads * kAcross * sizeof(i64));
#pragma unroll
    for (int i = 0; i < kAcross; ++i) memory[i * Config::kThreads + threadIdx.x] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAcross; ++i) values[i] = memory[i * Config::kThreads + (threadIdx.x ^ distance)];
    return values;
  }

  Index steps_, row_;
  int member_;
  Index run_ = kUnrolled;
  bool active_;
  int half_ = 0;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  Team<Problem> team(problem.rows(), problem.steps());
  admit_next_kernel();
  wait_for_previous_kernel();
  problem.compute(team);
}

}  // namespace isobit
