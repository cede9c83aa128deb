// Attention whose products four warps take together, by wgmma, which reads each key and value once for all four.
#pragma once

#include "cuda/attention.cuh"
#include "cuda/wgmma.cuh"

namespace isobit {

// A matrix of 16-bit values in shared memory, cut into panels of kPanel columns that are swizzled as wgmma reads them.
template <int kRows, int kColumns, int kPanel>
struct Panels {
  static constexpr int kCount = (kColumns + kPanel - 1) / kPanel, kRowBytes = 2 * kPanel;
  static constexpr int kBytes = kCount * kRows * kRowBytes;

  static ISOBIT_INLINE u32 offset(u32 row, u32 column) {
    return (column / kPanel * kRows + row) * kRowBytes + column % kPanel * 2;
  }
  static ISOBIT_INLINE u8* at(u32 start, u32 row, u32 column) {
    return dynamic_shared_memory() + start + (offset(row, column) ^ row * kRowBytes / 128 % (kRowBytes / 16) * 16);
  }
  static ISOBIT_INLINE u64 describe(u32 start) {
    return describe_tile<kRowBytes>(shared_address(dynamic_shared_memory()) + start);
  }
};

template <class Problem>
class WarpgroupProducts {
  static constexpr int kKeys = Problem::kKeyBlock;
  using Queries = Panels<Problem::kRows, Problem::kDepth, Problem::kKeyPanel>;
  using Keys = Panels<kKeys, Problem::kDepth, Problem::kKeyPanel>;
  using Values = Panels<kKeys, Problem::kWidth, Problem::kValuePanel>;
  static constexpr int kPanelSums = Problem::kValuePanel / 2;
  static_assert(Queries::kBytes + Problem::kKeyStages * (Keys::kBytes + Values::kBytes) <= Problem::kSharedBytes);

 public:
  static constexpr int kRowsTogether = 64, kSums = Values::kCount * kPanelSums;

  ISOBIT_INLINE WarpgroupProducts(int warp_row) : first_row_(warp_row & -kRowsTogether) {}

  static ISOBIT_INLINE u8* q_at(int row, int column) { return Queries::at(0, row, column); }
  static ISOBIT_INLINE u8* k_at(int stage, int row, int column) { return Keys::at(keys_of(stage), row, column); }
  static ISOBIT_INLINE u8* v_at(int stage, int row, int column) { return Values::at(values_of(stage), row, column); }
  static ISOBIT_INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  ISOBIT_INLINE void take_queries() {}

  // Keys that are not present are zeros, and cost less to multiply than to branch around.
  template <class Present>
  ISOBIT_INLINE void score(int stage, Present, float (&scores)[kKeys / 2]) const {
    const u64 q = Queries::describe(first_row_ * Queries::kRowBytes), k = Keys::describe(keys_of(stage));
    begin_products();
#pragma unroll
    for (int d = 0; d < Problem::kDepth; d += 16)
      multiply_tiles(Element(), scores, q + Queries::offset(0, d) / 16, k + Keys::offset(0, d) / 16, d > 0);
    commit_products();
    await_products<0>();
    pin(scores);
  }

  template <class Present>
  ISOBIT_INLINE void add_values(int stage, Present, Array<u32, 4> (&weights)[kKeys / 16], float (&sums)[kSums]) const {
    const u64 v = Values::describe(values_of(stage));
    pin(sums);
#pragma unroll
    for (Array<u32, 4>& sixteen : weights) pin(sixteen);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
#pragma unroll
      for (int panel = 0; panel < Values::kCount; ++panel) {
        multiply_held<true>(Element(), reinterpret_cast<float (&)[kPanelSums]>(sums[panel * kPanelSums]), weights[i],
                            v + Values::offset(i * 16, panel * Problem::kValuePanel) / 16, true);
      }
    }
    commit_products();
    await_products<0>();
    pin(sums);
  }

 private:
  using Element = typename Problem::Element;

  static ISOBIT_INLINE u32 keys_of(int stage) { return Queries::kBytes + stage * (Keys::kBytes + Values::kBytes); }
  static ISOBIT_INLINE u32 values_of(int stage) { return keys_of(stage) + Keys::kBytes; }

  int first_row_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  Attention<Problem, WarpgroupProducts<Problem>>(problem).run();
}

}  // namespace isobit
