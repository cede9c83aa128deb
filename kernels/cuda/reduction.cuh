// A team of threads reduces each row as a balanced tree. Each thread takes an aligned run of positions whose length is
// a power of two. That is a whole subtree, so the size of the team cannot change a bit.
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
    const auto leaf = [&](Index step) {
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
      return totals;
    };

    Totals totals = subtree<kUnrolled>(member_ * run_, leaf, merge);
    if constexpr (!Config::kSinglePass) {
      Totals unfinished[32];
      int depth = 0;
      for (Index done = 1; done * kUnrolled < run_; ++done) {
        unfinished[depth++] = totals;
        totals = subtree<kUnrolled>(member_ * run_ + done * kUnrolled, leaf, merge);
        for (Index carry = done; (carry & 1) != 0; carry >>= 1) totals = merge(unfinished[--depth], totals);
      }
    }
#pragma unroll
    for (int distance = kSpacing; distance < kSpacing * kSize; distance *= 2)
      totals = merge(totals, exchange(totals, distance));
#pragma unroll
    for (int i = 0; i < kAcross; ++i) totals[i] = combine(totals[i], identity);
    return totals;
  }

  template <class Body>
  ISOBIT_INLINE void for_each_step(Body body) const {
#pragma unroll kUnrolled
    for (Index i = 0; i < run_; ++i) {
      // A single pass revisits the thread's own steps, whose loads are still in registers.
      const Index step = Config::kSinglePass ? member_ * run_ + i : i * kSize + member_;
      if (active_ && step < steps_) body(smaller(step, steps_ - 1));
    }
  }

 private:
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

  Index steps_, member_, row_;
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
