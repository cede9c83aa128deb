// The running softmax of a warp's 16 queries, on the fragments that tensor cores produce and take.
// src/cpu/hopper_attention.cpp computes the same bits.
#pragma once

#include "cuda/attention_keys.cuh"
#include "cuda/mma.cuh"
#include "math/attention.hpp"

namespace isobit {

// A thread's element i of a fragment lies in the upper or the lower of its two rows.
ISOBIT_INLINE int half_of(int i) { return i / 2 % 2; }

// As a `Present`, which tells the sixteens of a block that hold any key.
struct AllPresent {
  ISOBIT_INLINE bool operator()(int) const { return true; }
};

// Scores of a block of keys. A thread has Problem::kKeysTogether adjacent keys at a time.
//
// Tensor cores add 16 terms at once, in no order. Where they total the weights too, the keys within each 16 are
// therefore free to lie so that a thread has four adjacent ones, whose bias is one load.
template <class Problem>
struct Scores {
  static constexpr int kKeys = Problem::kKeyBlock, kCount = kKeys / 2, kTogether = Problem::kKeysTogether;
  using Weights = typename Problem::Weights;

  // The key that a tensor core takes as its column or term `line`.
  static ISOBIT_INLINE int key_at(int line) {
    return kTogether == 4 ? (line & ~14) + (line & 6) * 2 + (line & 8) / 4 : line;
  }
  static ISOBIT_INLINE int key_of(int i) {
    return kTogether == 4 ? i / 8 * 16 + threadIdx.x % 4 * 4 + i / 4 % 2 * 2 + i % 2
                          : i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
  }

  // Calls `use(i, bias)` for each element. Rows and keys outside the problem get the bias of others.
  template <bool kWhole, class Present, class Use>
  static ISOBIT_INLINE void each_bias(const Problem& problem, QueryTile warp, Index first, Present present, Use use) {
    constexpr int kLanes = Problem::kBiasLanes;
    // Within the loop, this test would make each load wait for the one before.
    if (Problem::kBiased && !kWhole && problem.keys() == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (present(i / 8)) use(i, 0.0F);
      }
      return;
    }
#pragma unroll
    for (int group = 0; group < kCount / kLanes; ++group) {
      const int i = kLanes == 4 ? group / 2 * 8 + group % 2 * 2 : group * kLanes;
      if (!present(i / 8)) continue;
      Index vector = (first >> (kLanes / 2)) + key_of(i) / kLanes;
      if (!kWhole) vector = larger(smaller(vector, ceil_quotient(problem.keys(), kLanes) - 1), 0);
      float terms[kLanes] = {};
      if (Problem::kBiased)
        problem.bias(warp.batch, smaller(warp.row + threadIdx.x % 32 / 4 + half_of(i) * 8, problem.rows() - 1), vector,
                     terms);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) use(i + lane / 2 * 4 + lane % 2, terms[lane]);
    }
  }

  static ISOBIT_INLINE float capped(const Problem& problem, float product) {
    if (Problem::kPrescaled) product *= problem.units().factor;
    return Problem::kCapped ? coarse::tanh(product) : product;
  }

  template <bool kWhole>
  static ISOBIT_INLINE bool is_hidden(const Problem& problem, Index first, int i, float bias) {
    const Index key = first + key_of(i);
    return (!kWhole && (key < 0 || key >= problem.keys())) || (Problem::kHides && bias == minus_infinity());
  }

  static ISOBIT_INLINE void from_plain(const Problem& problem, float (&products)[kCount]) {
#pragma unroll
    for (float& product : products) product = Weights::score(capped(problem, product), problem.units());
  }

  template <bool kWhole>
  static ISOBIT_INLINE float biased(const Problem& problem, Index first, int i, float product, float bias) {
    product = capped(problem, product);
    const float score =
        Problem::kBiased ? Weights::score(product, bias, problem.units()) : Weights::score(product, problem.units());
    return is_hidden<kWhole>(problem, first, i, bias) ? minus_infinity() : score;
  }

  template <bool kWhole>
  static ISOBIT_INLINE void from_biased(const Problem& problem, QueryTile warp, Index first,
                                        float (&products)[kCount]) {
    each_bias<kWhole>(problem, warp, first, AllPresent(),
                      [&](int i, float bias) { products[i] = biased<kWhole>(problem, first, i, products[i], bias); });
  }
};

// Where a row's softmax stands after some keys.
struct RowTotals {
  float offsets[2] = {minus_infinity(), minus_infinity()};
  float totals[2] = {};
};

template <class Problem>
class RunningSoftmax {
 public:
  static constexpr int kKeys = Problem::kKeyBlock;
  using Rounded = Array<u32, 4>[kKeys / 16];

  // Turns scores into weights, and returns the factors for the sums so far.
  template <class Present>
  ISOBIT_INLINE Array<float, 2> weigh(const Problem& problem, Present present, float (&scores)[kKeys / 2]) {
    float largest[4] = {largest_[0], scores[1], largest_[1], scores[3]};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (present(i / 8) && i != 1 && i != 3) largest[i % 4] = math::max(largest[i % 4], scores[i]);
    }
    Origin origins[2];
    Array<float, 2> corrections;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& most = largest_[half] = math::max(largest[2 * half], largest[2 * half + 1]);
      most = math::max(most, __shfl_xor_sync(~0U, most, 1));
      most = math::max(most, __shfl_xor_sync(~0U, most, 2));
      origins[half] = Weights::origin(most, problem.units());
      corrections[half] = softmax_correction<Weights>(offsets_[half], origins[half].offset);
      offsets_[half] = origins[half].offset;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) totals_[i] *= corrections[half_of(i)];
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!present(i / 8)) continue;
      scores[i] = softmax_weight<Weights>(scores[i], origins[half_of(i)]);
      if (!Problem::kTotalsByProduct) totals_[2 * half_of(i)] += scores[i];
    }
    return corrections;
  }

  template <class Present>
  ISOBIT_INLINE void round(Present present, const float (&weights)[kKeys / 2], Rounded& rounded) {
    const u32 ones = Element::encode(1.0F, 1.0F);
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      rounded[i / 8][i / 2 % 4] = present(i / 8) ? Element::encode(weights[i], weights[i + 1]) : 0;
      if (Problem::kTotalsByProduct && i % 8 == 6 && present(i / 8))
        multiply_block(Element(), totals_, rounded[i / 8], ones, ones);
    }
  }

  // Ends a segment. The next starts afresh.
  ISOBIT_INLINE RowTotals close() {
    RowTotals closed = {{offsets_[0], offsets_[1]}, {totals_[0], totals_[2]}};
#pragma unroll
    for (float& total : closed.totals) {
      if (Problem::kTotalsByProduct) continue;
      total += __shfl_xor_sync(~0U, total, 1);
      total += __shfl_xor_sync(~0U, total, 2);
    }
    *this = {};
    return closed;
  }

 private:
  using Element = typename Problem::Element;
  using Weights = typename Problem::Weights;

  float largest_[2] = {minus_infinity(), minus_infinity()};
  float offsets_[2] = {minus_infinity(), minus_infinity()};
  // A fragment of the weights' product with a column of ones, or else in 0 and 2 this lane's share of the totals.
  float totals_[4] = {};
};

template <int kCount>
ISOBIT_INLINE void rescale(float (&sums)[kCount], Array<float, 2> corrections) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= corrections[half_of(i)];
}

template <int kCount>
ISOBIT_INLINE void clear(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) sum = 0;
}

// Room for a thread's sums in local memory. They stay there, since their address is hidden from the compiler.
template <int kCount>
struct LocalShelf {
  alignas(16) float values[kCount];

  ISOBIT_INLINE void put(int i, const float* four) {
    asm volatile("st.local.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_local(values + i)), "f"(four[0]),
                 "f"(four[1]), "f"(four[2]), "f"(four[3]));
  }
  ISOBIT_INLINE float4 get(int i) const {
    float4 four;
    asm volatile("ld.local.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
                 : "l"(__cvta_generic_to_local(values + i)));
    return four;
  }
};

// The same in shared memory, for the first kThreads of a block.
template <int kStart, int kThreads>
struct SharedShelf {
  static ISOBIT_INLINE float4& get(int i) {
    return reinterpret_cast<float4*>(dynamic_shared_memory() + kStart)[i / 4 * kThreads + threadIdx.x];
  }
  static ISOBIT_INLINE void put(int i, const float* four) { get(i) = {four[0], four[1], four[2], four[3]}; }
};

// The merged sums of a tile's earlier segments.
template <class Problem, class Shelf>
class EarlierSegments {
 public:
  ISOBIT_INLINE EarlierSegments(Shelf& shelf) : shelf_(shelf) {}

  // Adds them to a later segment's, and forgets them.
  template <int kCount>
  ISOBIT_INLINE void add_to(RowTotals& rows, float (&sums)[kCount]) {
    // Merging with nothing changes no bit. A branch around it would make a wide head's sums spill.
    if (Problem::kSegmentBlocks == 0 || (kCount <= 64 && !kept_)) return;
    SegmentMerge merges[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      merges[half] = merge_segments<typename Problem::Weights>(rows_.offsets[half], rows.offsets[half]);
      rows.offsets[half] = merges[half].offset;
      rows.totals[half] = merged(rows_.totals[half], rows.totals[half], merges[half]);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = kept_ ? shelf_.get(i) : float4{};
      sums[i] = merged(four.x, sums[i], merges[0]);
      sums[i + 1] = merged(four.y, sums[i + 1], merges[0]);
      sums[i + 2] = merged(four.z, sums[i + 2], merges[1]);
      sums[i + 3] = merged(four.w, sums[i + 3], merges[1]);
    }
    kept_ = false;
    rows_ = {};
  }

  template <int kCount>
  ISOBIT_INLINE void keep(const RowTotals& rows, const float (&sums)[kCount]) {
    if (Problem::kSegmentBlocks == 0) return;
    kept_ = true;
    rows_ = rows;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) shelf_.put(i, sums + i);
  }

 private:
  Shelf& shelf_;
  RowTotals rows_;
  bool kept_ = false;
};

// Whether a masked value that is infinite or NaN may have got into a warp's sums, through its weight of 0.
// It would be in the same column of every row, so the upper rows tell.
template <class Problem, int kCount>
ISOBIT_INLINE bool may_hold_masked_values(const float (&sums)[kCount]) {
  if (!Problem::kHides) return false;
  float probe = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (half_of(i) == 0) probe = math::fma(sums[i], 0.0F, probe);
  }
  return __any_sync(~0U, is_nan(probe));
}

// Hands a warp's results to the epilogue. Neighbouring lanes trade, so that each has four adjacent columns.
template <class Problem, int kCount>
ISOBIT_INLINE void finish_rows(const Problem& problem, QueryTile warp, const RowTotals& rows,
                               const float (&sums)[kCount]) {
  const int lane = threadIdx.x % 32;
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Index row = warp.row + lane / 4 + half * 8;
    const float total = rows.totals[half], inverse = 1 / total;
#pragma unroll
    for (int i = 2 * half; i < kCount && i / 8 * 16 < Problem::kWidth; i += 8) {
      float four[4];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float traded = __shfl_xor_sync(~0U, odd ? sums[i + j] : sums[i + 4 + j], 1);
        four[j] = odd ? traded : sums[i + j];
        four[2 + j] = odd ? sums[i + 4 + j] : traded;
      }
#pragma unroll
      for (float& value : four)
        value = normalised(value, total, inverse, Problem::kZeroIfEmpty || problem.keys() == 0, Problem::kZeroIfNan);
      const Index vector = warp.column / 4 + i / 8 * 4 + lane % 2 * 2 + lane / 2 % 2;
      if (row < problem.rows() && vector < ceil_quotient(problem.columns(), 4))
        problem.finish(warp.batch, row, vector, problem.fetch(warp.batch, row, vector), four);
    }
  }
  // Without this the compiler takes a loop around the call for divergent, and gives up its uniform registers.
  __syncwarp();
}

}  // namespace isobit
