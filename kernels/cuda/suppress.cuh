// Greedy suppression. A block takes one row of scores, in rounds: it selects the next best candidates, one for each
// thread, and its warps then settle theirs in turn.
//
// Problem: rows() for each sample, boxes(), score_at(sample, row, box), and the width() of the result.
#pragma once

#include "cuda/ranking.cuh"
#include "math/boxes.hpp"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Candidate = Ranked<u32>;
  constexpr int kThreads = Problem::kThreads;
  __shared__ Selection<u32, 2 * kThreads> selection;
  __shared__ __align__(16) Box kept[kThreads];
  // How many boxes a round has kept once each warp has had its turn.
  __shared__ int ends[kThreads / 32];
  admit_next_kernel();
  wait_for_previous_kernel();
  const int thread = threadIdx.x, lane = thread % 32;
  const Index row = blockIdx.x, width = problem.width();
  const Index sample = quotient(row, larger(problem.rows(), 1));
  const Box* boxes = static_cast<const Box*>(problem.buffers[0]) + sample * problem.boxes();
  const float* scores = static_cast<const float*>(problem.buffers[1]);
  const Index most = Index(max(min(*static_cast<const i64*>(problem.buffers[2]), i64(width)), i64(0)));
  const float overlap = *static_cast<const float*>(problem.buffers[3]);
  const float least_score = *static_cast<const float*>(problem.buffers[4]);
  i64* result = static_cast<i64*>(problem.buffers[5]) + row * width;

  Index count = 0;
  Candidate last = Candidate::none();
  for (int found = kThreads, round = 0; found == kThreads && count < most; ++round) {
    found = selection.template select<kThreads>(problem.boxes(), kThreads, [&](Index i) {
      const float score = scores[problem.score_at(sample, row - sample * problem.rows(), i)];
      const Candidate candidate{u32(i), sort_key<F32>(score, true)};
      const bool is_new = round == 0 || precedes(last, candidate);
      return is_candidate(score, least_score) && is_new ? candidate : Candidate::none();
    });
    if (found == 0) break;
    selection.template sort<kThreads>(found);
    last = selection.items[found - 1];
    bool is_open = thread < found;
    const u32 position = selection.items[is_open ? thread : 0].position;
    const Box box = boxes[position];
    const auto compare_with_kept = [&](int begin, int end) {
      for (int i = begin; i < end && is_open; ++i) is_open = !overlaps(box, kept[i], overlap);
    };
    for (Index first = 0; first < count; first += kThreads) {
      if (first + thread < count) kept[thread] = boxes[result[first + thread]];
      __syncthreads();
      compare_with_kept(0, int(smaller(kThreads, count - first)));
      __syncthreads();
    }

    int added = 0;
    for (int warp = 0; warp * 32 < found && count + added < most; ++warp) {
      if (warp == thread / 32) {
        int end = added;
        for (u32 open; (open = __ballot_sync(~0U, is_open)) != 0 && count + end < most; ++end) {
          if (lane == __ffs(open) - 1) {
            kept[end] = box;
            result[count + end] = position;
            is_open = false;
          }
          __syncwarp();
          compare_with_kept(end, end + 1);
        }
        if (lane == 0) ends[warp] = end;
      }
      __syncthreads();
      if (warp < thread / 32) compare_with_kept(added, ends[warp]);
      added = ends[warp];
    }
    count += added;
  }
  for (Index i = count + thread; i < width; i += kThreads) result[i] = -1;
}

}  // namespace isobit
