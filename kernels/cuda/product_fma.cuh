// A float32 product by FMA: chains of kChainLength terms, whose sums are added in ascending order.
// Chains are independent, so where tiles are few, several teams in a block take turns at them.
//
// Problem: that of tiles.cuh, with kTeams, kChainLength, kPanelWidth (of the packed weights) and kLoadWidth (of `a`).
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/tiles.cuh"

namespace isobit {

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  constexpr int kRows = Problem::kRows, kColumns = Problem::kColumns, kDepth = Problem::kDepth;
  constexpr int kOwnRows = Problem::kOwnRows, kOwnVectors = Problem::kOwnColumns / 4;
  constexpr int kAcross = kColumns / Problem::kOwnColumns, kDown = kRows / kOwnRows, kThreads = kAcross * kDown;
  constexpr int kPanel = Problem::kPanelWidth;
  using Four = Packed<F32, 4>;
  struct Stage {
    alignas(16) float a[kRows][kDepth + 4];  // the padding spreads rows over the banks
    alignas(16) float b[kDepth][kColumns];
  };
  constexpr int kTeams = Problem::kTeams, kChainSteps = Problem::kChainLength / kDepth;
  struct Memory {
    Stage stages[kTeams][Problem::kStages];
    float chains[kTeams - 1 + (kTeams == 1)][kTeams == 1 ? 1 : kOwnRows * kOwnVectors * 4][kThreads];
  };
  static_assert(sizeof(Memory) <= Problem::kSharedBytes && kTeams * kThreads == Problem::kThreads);
  static_assert(kRows % kOwnRows == 0 && kColumns % Problem::kOwnColumns == 0 && Problem::kOwnColumns % 4 == 0);
  static_assert(Problem::kChainLength % kDepth == 0, "a chain must end with a k-block");
  const u32 team = kTeams == 1 ? 0 : threadIdx.x / kThreads, thread = threadIdx.x % kThreads;
  Memory& memory = *reinterpret_cast<Memory*>(dynamic_shared_memory());
  Stage* stages = memory.stages[team];
  const auto first_term = [&](Index step) {
    return (step / kChainSteps * (kTeams - 1) * kChainSteps + Index(team) * kChainSteps + step) * kDepth;
  };
  const TileOrigin origin = tile_origin<kRows, kColumns>(problem, blockIdx.x);
  const Index depth = Problem::kTaps * problem.channels();

  constexpr int kWidth = Problem::kLoadWidth;
  constexpr int kLoadersAcross = kDepth / kWidth, kLoadersDown = kThreads / kLoadersAcross;
  constexpr int kLoads = kRows / kLoadersDown;
  static_assert(kLoads * kLoadersDown == kRows && kDepth % (kThreads / (kColumns / 4)) == 0,
                "the loaders must cover a stage");
  typename Problem::Pixel pixels[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    pixels[i] = problem.pixel(origin.batch,
                              smaller(origin.row + thread / kLoadersAcross + i * kLoadersDown, problem.rows() - 1));
  }
  const auto load_a = [&](Index step, int stage) {
    const int column = thread % kLoadersAcross * kWidth;
    const Index k = first_term(step) + column;
    const Index tap = Problem::kTaps == 1 ? 0 : quotient(k, problem.channels());
    const Index offset = problem.tap_offset(tap) + k - tap * problem.channels();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool inside = k < depth && problem.inside(pixels[i], tap);
      copy_async<4 * kWidth>(&stages[stage].a[thread / kLoadersAcross + i * kLoadersDown][column],
                             problem.a() + (inside ? pixels[i].offset + offset : 0), inside ? 4 * kWidth : 0);
    }
  };

  const Index panels = ceil_quotient(problem.columns(), kPanel);
  const int b_column = thread % (kColumns / 4) * 4;
  const Index panel = origin.batch * panels + smaller((origin.column + b_column) / kPanel, panels - 1);
  const float* b = problem.b() + panel * depth * kPanel + (origin.column + b_column) % kPanel;
  const auto load_b = [&](Index step, int stage) {
#pragma unroll
    for (int i = 0; i < kDepth; i += kThreads / (kColumns / 4)) {
      const int line = i + thread / (kColumns / 4);
      const Index k = first_term(step) + line;
      copy_async<16>(&stages[stage].b[line][b_column], b + (k < depth ? k * kPanel : 0), k < depth ? 16 : 0);
    }
  };

  const int x = thread % kAcross, y = thread / kAcross;
  const Index steps =
      kTeams == 1 ? ceil_quotient(depth, kDepth) : ceil_quotient(depth, kTeams * Problem::kChainLength) * kChainSteps;
  float chains[kOwnRows][kOwnVectors * 4] = {};
  float totals[kOwnRows][kOwnVectors * 4] = {};
  const auto end_chains = [&] {
#pragma unroll
    for (int i = 0; i < kOwnRows * kOwnVectors * 4; ++i) {
      float& chain = chains[i % kOwnRows][i / kOwnRows];
      if (team == 0) totals[i % kOwnRows][i / kOwnRows] += chain;
      if (team > 0) memory.chains[team - 1][i][thread] = chain;
      chain = 0;
    }
    if (kTeams > 1) __syncthreads();
    for (int other = 0; other < kTeams - 1 && team == 0; ++other) {
#pragma unroll
      for (int i = 0; i < kOwnRows * kOwnVectors * 4; ++i)
        totals[i % kOwnRows][i / kOwnRows] += memory.chains[other][i][thread];
    }
  };
  run_pipeline<Problem::kStages, Problem::kConstantWeights>(steps, load_a, load_b, [&](Index step, int stage) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 4) {
      Four a[kOwnRows];
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) a[r] = Four::load(stages[stage].a[y + r * kDown], k, true);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int v = 0; v < kOwnVectors; ++v) {
          const Four weights = Four::load(stages[stage].b[k + i], (x + v * kAcross) * 4, true);
#pragma unroll
          for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
            for (int c = 0; c < 4; ++c) chains[r][v * 4 + c] = math::fma(a[r][i], weights[c], chains[r][v * 4 + c]);
          }
        }
      }
    }
    if (steps > kChainSteps && (step + 1) % kChainSteps == 0 && step + 1 < steps) end_chains();
  });
  end_chains();
  if (team > 0) return;

#pragma unroll
  for (int v = 0; v < kOwnVectors; ++v) {
    const Index vectors = ceil_quotient(problem.columns(), 4);
    const Index vector = origin.column / 4 + x + v * kAcross;
    typename Problem::Fetched fetched[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      fetched[r] = problem.fetch(origin.batch, smaller(origin.row + y + r * kDown, problem.rows() - 1),
                                 smaller(vector, vectors - 1));
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const Index row = origin.row + y + r * kDown;
      if (row < problem.rows() && vector < vectors)
        problem.finish(origin.batch, row, vector, fetched[r], &totals[r][v * 4]);
    }
  }
}

}  // namespace isobit
