// Attention's two products for up to 8 rows, shared among the first Problem::kTeam warps of a block. Each scores some
// of the keys and adds some of the columns, and all of them take the same softmax, so the bits are those of one warp.
#pragma once

#include "cuda/attention_warp_products.cuh"

namespace isobit {

template <class Problem>
class TeamProducts {
  using Memory = WarpProducts<Problem>;
  static constexpr int kKeys = Problem::kKeyBlock, kDepth = Problem::kDepth, kTeam = Problem::kTeam;
  static constexpr int kOwnKeys = kKeys / kTeam, kOwnColumns = kDepth / kTeam, kPitch = kDepth + 8;
  static_assert(kOwnKeys % 16 == 0 && kOwnColumns % 16 == 0 && Problem::kRows == 16);

 public:
  static constexpr int kSums = kOwnColumns / 2;
  // After the stages. The block's barrier in each step keeps one step's scores from overwriting the last one's.
  static constexpr int kExchangeStart = 2 * kPitch * (16 + 2 * Problem::kKeyStages * kKeys);
  static_assert(kExchangeStart + kKeys / 16 * 32 * sizeof(float4) <= Problem::kSharedBytes);

  ISOBIT_INLINE TeamProducts(int member) : member_(member) {}

  ISOBIT_INLINE void take_queries() {
#pragma unroll
    for (int d = 0; d < kDepth / 16; ++d) q_[d] = load_left<kPitch>(Memory::q_at(0, d * 16));
  }

  // Those of the lower rows are 0.
  template <class Present>
  ISOBIT_INLINE void score(int stage, Present, float (&scores)[kKeys / 2]) const {
    float own[kOwnKeys / 16][8] = {};
#pragma unroll
    for (int d = 0; d < kDepth / 16; ++d) {
#pragma unroll
      for (int i = 0; i < kOwnKeys / 16; ++i) {
        const Array<u32, 4> k = load_right<kPitch>(Memory::k_at(stage, member_ * kOwnKeys + i * 16, d * 16));
        multiply_block(Element(), &own[i][0], q_[d], k[0], k[1]);
        multiply_block(Element(), &own[i][4], q_[d], k[2], k[3]);
      }
    }
    float4* exchange = reinterpret_cast<float4*>(dynamic_shared_memory() + kExchangeStart) + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kOwnKeys / 16; ++i)
      exchange[(member_ * kOwnKeys / 16 + i) * 32] = {own[i][0], own[i][1], own[i][4], own[i][5]};
    asm volatile("bar.sync 1, %0;" ::"n"(32 * kTeam) : "memory");
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const float4 upper = exchange[i * 32];
      const float eight[8] = {upper.x, upper.y, 0, 0, upper.z, upper.w, 0, 0};
#pragma unroll
      for (int j = 0; j < 8; ++j) scores[i * 8 + j] = eight[j];
    }
  }

  template <class Present>
  ISOBIT_INLINE void add_values(int stage, Present present, Array<u32, 4> (&weights)[kKeys / 16],
                                float (&sums)[kSums]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      if (!present(i)) continue;
#pragma unroll
      for (int e = 0; e < kOwnColumns / 16; ++e) {
        const Array<u32, 4> v =
            load_right_by_terms<kPitch>(Memory::v_at(stage, i * 16, member_ * kOwnColumns + e * 16));
        multiply_block(Element(), &sums[e * 8], weights[i], v[0], v[1]);
        multiply_block(Element(), &sums[e * 8 + 4], weights[i], v[2], v[3]);
      }
    }
  }

 private:
  using Element = typename Problem::Element;

  int member_;
  Array<u32, 4> q_[kDepth / 16];
};

template <class Problem, bool kShared = (Problem::kTeam > 1)>
struct ProductsFor {
  using Type = TeamProducts<Problem>;
};
template <class Problem>
struct ProductsFor<Problem, false> {
  using Type = WarpProducts<Problem>;
};

}  // namespace isobit
