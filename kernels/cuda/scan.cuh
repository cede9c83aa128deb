// A running total in the order of ir::ScanOrder. A thread takes a run. A block takes one tile of a long row, or several
// short rows with team() threads each.
//
// Problem: Element, combine(a, b), identity(), rows(), length(), team(), kFromEnd, kWritesTotals and kReadsTotals.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  using Element = typename Problem::Element;
  using Stored = typename Element::Stored;
  using Value = typename Element::Value;
  constexpr int kRun = 16, kThreads = Problem::kThreads, kTile = kRun * kThreads;
  static_assert(kThreads == kRun * kRun, "a block takes a tile");
  // The gaps keep the runs of a warp in different banks.
  __shared__ Value staged[kTile + kTile / 32];
  __shared__ Value run_totals[kThreads], group_totals[kThreads];
  const auto cell = [&](int i) -> Value& { return staged[i + i / 32]; };
  admit_next_kernel();
  wait_for_previous_kernel();

  const Index length = problem.length(), tiles = larger(ceil_quotient(length, kTile), 1);
  const int team = int(problem.team()), teams = kThreads / team, thread = threadIdx.x;
  const Index first_row = quotient(Index(blockIdx.x), tiles) * teams, tile = Index(blockIdx.x) % tiles;
  const int rows = int(smaller(teams, problem.rows() - first_row));
  // Where the tile starts in its row, which may be before the row does; and the part of the row that it holds.
  const Index origin = tile * kTile - (Problem::kFromEnd ? tiles * team * kRun - length : 0);
  const Index begin = larger(origin, 0);
  const int held = int(smaller(origin + team * kRun, length) - begin);
  const Index start = first_row * length + begin;
#pragma unroll
  for (int turn = 0; turn < kRun; ++turn) {
    const int i = turn * kThreads + thread;
    if (i < rows * held) cell(i) = Element::decode(static_cast<const Stored*>(problem.buffers[0])[start + i]);
  }
  __syncthreads();

  const int row = thread / team, member = thread % team;
  const int first = int(origin - begin) + member * kRun;
  const auto is_held = [&](int i) { return row < rows && first + i >= 0 && first + i < held; };
  Value terms[kRun], total = problem.identity();
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (is_held(i)) total = Problem::combine(total, cell(row * held + first + i));
    terms[i] = total;
  }
  run_totals[thread] = total;
  __syncthreads();

  const int missing = Problem::kFromEnd ? -team & (kRun - 1) : 0;
  const int group_start = member - (member + missing) % kRun;
  Value runs = problem.identity(), groups = problem.identity(), before = problem.identity();
  for (int i = group_start < 0 ? 0 : group_start; i < member; ++i)
    runs = Problem::combine(runs, run_totals[row * team + i]);
  group_totals[thread] = Problem::combine(runs, total);
  __syncthreads();
  for (int last = kRun - 1 - missing; last < member; last += kRun)
    groups = Problem::combine(groups, group_totals[row * team + last]);

  if constexpr (Problem::kWritesTotals) {
    if (thread == kThreads - 1)
      static_cast<Value*>(problem.buffers[1])[blockIdx.x] = Problem::combine(groups, Problem::combine(runs, total));
  } else {
    if (Problem::kReadsTotals && tile > 0) before = static_cast<const Value*>(problem.buffers[1])[blockIdx.x - 1];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (is_held(i))
        cell(row * held + first + i) =
            Problem::combine(before, Problem::combine(groups, Problem::combine(runs, terms[i])));
    }
    __syncthreads();
    Stored* result = static_cast<Stored*>(problem.buffers[Problem::kReadsTotals ? 2 : 1]) + start;
    for (int i = thread; i < rows * held; i += kThreads) result[i] = Element::encode(Element::from(cell(i)));
  }
}

}  // namespace isobit
