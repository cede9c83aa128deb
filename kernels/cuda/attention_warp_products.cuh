// Attention's two products as one warp takes them, by mma.sync, and the shared memory that they read.
#pragma once

#include "cuda/mma.cuh"

namespace isobit {

template <class Problem>
class WarpProducts {
  static constexpr int kKeys = Problem::kKeyBlock;
  static constexpr int kDepthBlocks = (Problem::kDepth + 15) / 16, kWidthBlocks = (Problem::kWidth + 15) / 16;
  static constexpr bool kHoldsQueries = Problem::kDepth <= 128;
  // The padding spreads rows over the banks.
  static constexpr int kKeyPitch = kDepthBlocks * 16 + 8, kValuePitch = kWidthBlocks * 16 + 8;

 public:
  static constexpr int kRowsTogether = 16, kSums = kWidthBlocks * 8;

  ISOBIT_INLINE WarpProducts(int warp_row) : warp_row_(warp_row) {}

  static ISOBIT_INLINE u16* q_at(int row, int column) { return &memory().q[row][column]; }
  static ISOBIT_INLINE u16* k_at(int stage, int row, int column) { return &memory().k[stage][row][column]; }
  static ISOBIT_INLINE u16* v_at(int stage, int row, int column) { return &memory().v[stage][row][column]; }
  static ISOBIT_INLINE void publish_copies() {}

  ISOBIT_INLINE void take_queries() {
#pragma unroll
    for (int d = 0; kHoldsQueries && d < kDepthBlocks; ++d) q_[d] = load_left<kKeyPitch>(q_at(warp_row_, d * 16));
  }

  template <class Present>
  ISOBIT_INLINE void score(int stage, Present present, float (&scores)[kKeys / 2]) const {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll(kHoldsQueries ? kDepthBlocks : 2)
    for (int d = 0; d < kDepthBlocks; ++d) {
      const Array<u32, 4> q = kHoldsQueries ? q_[d] : load_left<kKeyPitch>(q_at(warp_row_, d * 16));
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        if (!present(i)) continue;
        const Array<u32, 4> k = load_right<kKeyPitch>(k_at(stage, i * 16, d * 16));
        multiply_block(Element(), &scores[i * 8], q, k[0], k[1]);
        multiply_block(Element(), &scores[i * 8 + 4], q, k[2], k[3]);
      }
    }
  }

  template <class Present>
  ISOBIT_INLINE void add_values(int stage, Present present, Array<u32, 4> (&weights)[kKeys / 16],
                                float (&sums)[kSums]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      if (!present(i)) continue;
#pragma unroll
      for (int e = 0; e < kWidthBlocks; ++e) {
        const Array<u32, 4> v = load_right_by_terms<kValuePitch>(v_at(stage, i * 16, e * 16));
        multiply_block(Element(), &sums[e * 8], weights[i], v[0], v[1]);
        multiply_block(Element(), &sums[e * 8 + 4], weights[i], v[2], v[3]);
      }
    }
  }

 private:
  using Element = typename Problem::Element;

  struct Memory {
    alignas(16) u16 q[Problem::kRows][kKeyPitch];
    alignas(16) u16 k[Problem::kKeyStages][kKeys][kKeyPitch];
    alignas(16) u16 v[Problem::kKeyStages][kKeys][kValuePitch];
  };
  static_assert(sizeof(Memory) <= Problem::kSharedBytes);
  static ISOBIT_INLINE Memory& memory() { return *reinterpret_cast<Memory*>(dynamic_shared_memory()); }

  int warp_row_;
  Array<u32, 4> q_[kHoldsQueries ? kDepthBlocks : 1];
};

}  // namespace isobit
