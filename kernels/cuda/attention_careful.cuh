// The slow path for queries whose sums are not finite. Tensor cores make NaN of a masked value that is infinite or NaN,
// although its weight is 0. Here such values are multiplied once for each row, with those that it must not see as
// zeros.
//
// A warp works alone and reads global memory, so any kernel can call this without regard to its pipeline.
#pragma once

#include "cuda/attention_softmax.cuh"

namespace isobit {

template <class Problem>
class CarefulAttention {
 public:
  ISOBIT_INLINE CarefulAttention(const Problem& problem, QueryTile warp) : problem_(problem), warp_(warp) {}

  ISOBIT_INLINE void run() {
    const Index end = smaller(warp_.column + Problem::kWidth, problem_.columns());
#pragma unroll 1
    for (; warp_.column < end; warp_.column += 2 * kSums) {
      KeyWalk<Problem, 16> walk(problem_, warp_);
      RunningSoftmax<Problem> softmax;
      LocalShelf<kSums> shelf;
      EarlierSegments<Problem, LocalShelf<kSums>> earlier(shelf);
      float sums[kSums] = {};
      for (KeyBlock block = walk.next();;) {
        add_block(block.first, softmax, sums);
        const bool last = block.last;
        if (!last) block = walk.next();
        if (!last && !block.opens_segment) continue;
        RowTotals rows = softmax.close();
        earlier.add_to(rows, sums);
        if (last) {
          finish_rows(problem_, warp_, rows, sums);
          break;
        }
        earlier.keep(rows, sums);
        clear(sums);
      }
    }
  }

 private:
  using Element = typename Problem::Element;
  using Block = Scores<Problem>;
  static constexpr int kKeys = Problem::kKeyBlock, kSums = 16;

  static ISOBIT_INLINE u32 pair_at(const u16* row, int column) {
    return column < Problem::kDepth ? *reinterpret_cast<const u32*>(row + column) : 0;
  }

  ISOBIT_INLINE Index key_at(Index first, int line) const {
    return larger(smaller(first + Block::key_at(line), problem_.keys() - 1), 0);
  }

  // The loops are not unrolled, which keeps the code short and its arrays in local memory.
  ISOBIT_INLINE void add_block(Index first, RunningSoftmax<Problem>& softmax, float (&sums)[kSums]) const {
    const int lane = threadIdx.x % 32;
    float scores[kKeys / 2];
    u64 hidden = 0;
#pragma unroll 1
    for (int i = 0; i < kKeys / 2; i += 4) {
      const Index rows[2] = {smaller(warp_.row + lane / 4, problem_.rows() - 1),
                             smaller(warp_.row + lane / 4 + 8, problem_.rows() - 1)};
      const u16 *upper = problem_.q(warp_.batch, rows[0]), *lower = problem_.q(warp_.batch, rows[1]);
      const u16* k = problem_.k(warp_.batch, key_at(first, 2 * i + lane / 4));
      float products[4] = {};
#pragma unroll 2
      for (int d = 0; d < Problem::kDepth; d += 16) {
        const int at = d + lane % 4 * 2;
        multiply_block(Element(), products,
                       {pair_at(upper, at), pair_at(lower, at), pair_at(upper, at + 8), pair_at(lower, at + 8)},
                       pair_at(k, at), pair_at(k, at + 8));
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float bias = bias_at(rows[half_of(j)], key_at(first, 2 * i + lane % 4 * 2 + j % 2));
        hidden |= u64(Block::template is_hidden<false>(problem_, first, i + j, bias)) << (i + j);
        scores[i + j] = Block::template biased<false>(problem_, first, i + j, products[j], bias);
      }
    }
    rescale(sums, softmax.weigh(problem_, AllPresent(), scores));
    typename RunningSoftmax<Problem>::Rounded weights;
    softmax.round(AllPresent(), scores, weights);
#pragma unroll 1
    for (int i = 0; i < kKeys / 16; ++i) add_values(first, 16 * i, weights[i], u32(hidden >> 8 * i), sums);
  }

  ISOBIT_INLINE float bias_at(Index row, Index key) const {
    constexpr int kLanes = Problem::kBiasLanes;
    float terms[kLanes];
    problem_.bias(warp_.batch, row, key / kLanes, terms);
    float bias = terms[0];
#pragma unroll
    for (int lane = 1; lane < kLanes; ++lane) bias = key % kLanes == lane ? terms[lane] : bias;
    return bias;
  }

  // Bit i of `hidden` belongs to element i of these 16 keys' fragment. A lane holds the same four keys of the values.
  ISOBIT_INLINE void add_values(Index first, int line, const Array<u32, 4>& weights, u32 hidden,
                                float (&sums)[kSums]) const {
    const int lane = threadIdx.x % 32;
    u16 values[kSums / 4][4];
    bool finite = true;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const Index key = key_at(first, line + lane % 4 * 2 + i % 4 / 2 * 8 + i % 2);
      const Index column = smaller(warp_.column + i / 4 * 8 + lane / 4, problem_.columns() - 1);
      values[i / 4][i % 4] = problem_.v(warp_.batch, key)[column];
      finite = finite && !is_nan(Element::decode(values[i / 4][i % 4]) * 0);
    }
    const bool together = __all_sync(~0U, finite);
#pragma unroll 1
    for (int row = 0; row < (together ? 1 : 16); ++row) {
      const u32 unseen = together ? 0 : __shfl_sync(~0U, hidden, row % 8 * 4 + lane % 4) >> (row / 8 * 2);
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const auto seen = [&](int j) { return (unseen >> (j / 2 * 4 + j % 2) & 1) != 0 ? 0U : u32(values[i / 4][j]); };
        float next[4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
        multiply_block(Element(), next, weights, seen(0) | seen(1) << 16, seen(2) | seen(3) << 16);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] = together || row == lane / 4 + half_of(j) * 8 ? next[j] : sums[i + j];
      }
    }
  }

  const Problem& problem_;
  QueryTile warp_;
};

}  // namespace isobit
