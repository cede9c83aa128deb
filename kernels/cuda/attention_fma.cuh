// Attention with the bits of a product by FMA, a softmax and another product, in memory that does not grow with the
// keys. src/cpu/float32_attention.cpp computes the same bits.
//
// A block passes over the keys three times: for each row's largest score, for its total, and for the result. It keeps
// the scores of the first Problem::kKeptBlocks blocks of keys in shared memory, and computes the others again.
// A thread has four queries, and four adjacent keys or columns of every 64.
#pragma once

#include "cuda/attention_keys.cuh"
#include "math/attention.hpp"

namespace isobit {

template <class Problem>
class FmaAttention {
 public:
  ISOBIT_INLINE FmaAttention(const Problem& problem)
      : problem_(problem), tile_(tile_of_block<kRows>(problem)), blocks_(ceil_quotient(problem.keys(), kKeys)) {}

  ISOBIT_INLINE void run() {
    admit_next_kernel();
    wait_for_previous_kernel();
    first_key_ = first_key_of(problem_, tile_.batch);
    float subtrees[32];
    // One loop for the three passes, so that the scores' code exists once.
#pragma unroll 1
    for (int pass = 0; pass < 3; ++pass) {
#pragma unroll 1
      for (int block = 0; block < blocks_; ++block) {
        Square scores;
        const bool wanted = is_wanted(block);
        if (wanted) find_scores(block, pass > 0, scores);
        if (pass == 0 && wanted) note_largest(scores);
        if (pass == 1) add_to_tree(subtrees, block, wanted ? block_total(scores) : 0.0F);
        if (pass == 2 && wanted) add_values(block, scores);
        if (pass == 2 && ((block + 1) % (kChain / kKeys) == 0 || block + 1 == blocks_)) end_chain();
      }
      if (pass == 1) find_inverses(subtrees);
    }
    finish();
  }

 private:
  static constexpr int kRows = Problem::kRows, kKeys = 64, kSlice = 32, kChain = Problem::kChainLength;
  static constexpr int kPanels = (Problem::kWidth + 63) / 64, kThreads = Problem::kThreads, kPitch = kSlice + 4;
  static_assert(kThreads == 4 * kRows && kChain % kKeys == 0);

  struct Square {
    alignas(16) float at[4][4];
    // Bit 4 * row + key.
    u32 hidden;
  };

  struct Memory {
    union {
      struct {
        alignas(16) float q[kRows][kPitch];
        alignas(16) float k[kKeys][kPitch];
      };
      struct {
        alignas(16) float weights[kRows][kKeys + 4];
        alignas(16) float v[kKeys][64];
      };
    };
    float kept[Problem::kKeptBlocks][17][kThreads];
  };
  static_assert(sizeof(Memory) <= Problem::kSharedBytes);
  static ISOBIT_INLINE Memory& memory() { return *reinterpret_cast<Memory*>(dynamic_shared_memory()); }

  static ISOBIT_INLINE int across() { return threadIdx.x % 16; }
  static ISOBIT_INLINE int down() { return threadIdx.x / 16; }
  static ISOBIT_INLINE Packed<F32, 4>& four_at(float& first) { return reinterpret_cast<Packed<F32, 4>&>(first); }

  // The sums run from the sample's first key to the last, and then over those before it.
  ISOBIT_INLINE Index key_at(Index position) const {
    const Index key = smaller(position, problem_.keys() - 1) + first_key_;
    return key < problem_.keys() ? key : key - problem_.keys();
  }
  ISOBIT_INLINE Index row_at(int line) const { return smaller(tile_.row + line, problem_.rows() - 1); }

  ISOBIT_INLINE bool is_wanted(int block) const {
    if (!Problem::kSurveyed) return true;
    static_assert(Problem::kSurveyCell % kRows == 0);
    const Index key = key_at(Index(block) * kKeys + threadIdx.x % kKeys);
    return __syncthreads_or(Problem::kSomeVisible &
                            problem_.survey(tile_.batch, tile_.row / Problem::kSurveyCell, key / Problem::kSurveyCell));
  }

  ISOBIT_INLINE void find_scores(int block, bool again, Square& scores) const {
    const bool keeps = block < Problem::kKeptBlocks;
    auto& kept = memory().kept[keeps ? block : 0];
    if (keeps && again) {
#pragma unroll
      for (int i = 0; i < 16; ++i) scores.at[i / 4][i % 4] = kept[i][threadIdx.x];
      scores.hidden = to_bits(kept[16][threadIdx.x]);
      return;
    }
    multiply(block, scores);
    scores.hidden = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Index position = Index(block) * kKeys + across() * 4 + i % 4;
      float bias = 0;
      if (Problem::kBiased) problem_.bias(tile_.batch, row_at(down() * 4 + i / 4), key_at(position), &bias);
      const bool hidden = position >= problem_.keys() || (Problem::kHides && bias == minus_infinity());
      float& score = scores.at[i / 4][i % 4];
      if (Problem::kCapped) score = math::tanh(score * problem_.units().factor);
      score = hidden ? minus_infinity() : math::fma(score, problem_.units().scale, bias);
      scores.hidden |= u32(hidden) << i;
      if (keeps) kept[i][threadIdx.x] = score;
    }
    if (keeps) kept[16][threadIdx.x] = float_from_bits(scores.hidden);
  }

  ISOBIT_INLINE void multiply(int block, Square& products) const {
    float chain[4][4] = {};
    products = {};
#pragma unroll 1
    for (int first = 0; first < Problem::kDepth; first += kSlice) {
      __syncthreads();
#pragma unroll
      for (int done = 0; done < (kRows + kKeys) * kSlice / 4; done += kThreads) {
        const int line = (done + threadIdx.x) / (kSlice / 4), d = threadIdx.x % (kSlice / 4) * 4;
        const bool is_query = done < kRows * kSlice / 4;
        // A thread's four keys lie 16 lines apart, so that neighbours read different banks.
        const int key = line - kRows;
        const float* row = is_query ? problem_.q(tile_.batch, row_at(line))
                                    : problem_.k(tile_.batch, key_at(Index(block) * kKeys + key % 16 * 4 + key / 16));
        four_at(is_query ? memory().q[line][d] : memory().k[key][d]) =
            Packed<F32, 4>::load(row, first + d, first + d < Problem::kDepth);
      }
      __syncthreads();
#pragma unroll 2
      for (int d = 0; d < kSlice; d += 4) {
        Packed<F32, 4> q[4], k[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          q[i] = four_at(memory().q[down() * 4 + i][d]);
          k[i] = four_at(memory().k[i * 16 + across()][d]);
        }
#pragma unroll
        for (int i = 0; i < 64; ++i)
          chain[i / 4 % 4][i % 4] = math::fma(q[i / 4 % 4][i / 16], k[i % 4][i / 16], chain[i / 4 % 4][i % 4]);
      }
      if ((first + kSlice) % kChain != 0 && first + kSlice < Problem::kDepth) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        products.at[i / 4][i % 4] += chain[i / 4][i % 4];
        chain[i / 4][i % 4] = 0;
      }
    }
  }

  ISOBIT_INLINE void note_largest(const Square& scores) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float* x = scores.at[row];
      float most = math::max(math::max(x[0], x[1]), math::max(x[2], x[3]));
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 2) most = math::max(most, __shfl_xor_sync(~0U, most, distance));
      largest_[row] = math::max(largest_[row], most);
    }
  }

  // The subtree of 64 keys, for this thread's row number across() % 4.
  ISOBIT_INLINE float block_total(const Square& scores) const {
    float own = 0;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const auto weight = [&](int key) { return math::exp(scores.at[row][key] - largest_[row]); };
      float total = (weight(0) + weight(1)) + (weight(2) + weight(3));
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 2) total += __shfl_xor_sync(~0U, total, distance);
      if (across() % 4 == row) own = total;
    }
    return own;
  }

  // A level holds a subtree that waits for its right neighbour, where the count of blocks so far has a 1.
  static ISOBIT_INLINE void add_to_tree(float* subtrees, int block, float total) {
    int level = 0;
    for (; (block >> level & 1) != 0; ++level) total += subtrees[level];
    subtrees[level] = total;
  }

  ISOBIT_INLINE void find_inverses(const float* subtrees) {
    float total = 0;
    for (int level = 0; blocks_ >> level != 0; ++level) {
      if ((blocks_ >> level & 1) != 0) total += subtrees[level];
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const bool is_empty = largest_[row] == minus_infinity();
      const float sum = __shfl_sync(~0U, total, row, 4);
      inverses_[row] = is_empty ? float_from_bits(0x7fc00000) : 1 / sum;
      zeroed_ |= u32(is_empty ? Problem::kZeroIfEmpty || problem_.keys() == 0 : Problem::kZeroIfNan && is_nan(sum))
                 << row;
    }
  }

  // A hidden key has the weight -0, which no other has.
  ISOBIT_INLINE void add_values(int block, const Square& scores) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = i / 4;
      const float weight = Problem::Element::from(math::exp(scores.at[row][i % 4] - largest_[row]) * inverses_[row]);
      memory().weights[down() * 4 + row][across() * 4 + i % 4] = (scores.hidden >> i & 1) != 0 ? -0.0F
                                                                 : (zeroed_ >> row & 1) != 0   ? 0.0F
                                                                                               : weight;
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel > 0) __syncthreads();
      const Index column = tile_.column + panel * 64 + across() * 4;
      float probe = 0;
#pragma unroll
      for (int done = 0; done < kKeys; done += kThreads / 16) {
        const Index position = Index(block) * kKeys + done + down();
        const auto four = Packed<F32, 4>::load(problem_.v(tile_.batch, key_at(position)), column,
                                               position < problem_.keys() && column < problem_.columns());
        four_at(memory().v[done + down()][across() * 4]) = four;
#pragma unroll
        for (int i = 0; i < 4; ++i) probe = math::fma(four[i], 0.0F, probe);
      }
      if (__syncthreads_or(Problem::kHides && is_nan(probe))) {
        multiply_values<true>(chains_[panel]);
      } else {
        multiply_values<false>(chains_[panel]);
      }
    }
  }

  template <bool kSkipsHidden>
  static ISOBIT_INLINE void multiply_values(float (&chain)[4][4]) {
#pragma unroll(kSkipsHidden ? 1 : 2)
    for (int key = 0; key < kKeys; key += 4) {
      Packed<F32, 4> weights[4], v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = four_at(memory().weights[down() * 4 + i][key]);
        v[i] = four_at(memory().v[key + i][across() * 4]);
      }
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const float weight = weights[i / 4 % 4][i / 16];
        float& sum = chain[i / 4 % 4][i % 4];
        if (!kSkipsHidden || to_bits(weight) != to_bits(-0.0F)) sum = math::fma(weight, v[i / 16][i % 4], sum);
      }
    }
  }

  ISOBIT_INLINE void end_chain() {
#pragma unroll
    for (int i = 0; i < kPanels * 16; ++i) {
      sums_[i / 16][i / 4 % 4][i % 4] += chains_[i / 16][i / 4 % 4][i % 4];
      chains_[i / 16][i / 4 % 4][i % 4] = 0;
    }
  }

  ISOBIT_INLINE void finish() {
#pragma unroll
    for (int i = 0; i < kPanels * 4; ++i) {
      const Index row = tile_.row + down() * 4 + i % 4, vector = tile_.column / 4 + i / 4 * 16 + across();
      float* four = sums_[i / 4][i % 4];
      // A row of NaN may have met no key at all.
      if (is_nan(inverses_[i % 4]) && (zeroed_ >> i % 4 & 1) == 0)
        four[0] = four[1] = four[2] = four[3] = inverses_[i % 4];
      if (row < problem_.rows() && vector < ceil_quotient(problem_.columns(), 4))
        problem_.finish(tile_.batch, row, vector, problem_.fetch(tile_.batch, row, vector), four);
    }
  }

  const Problem& problem_;
  QueryTile tile_;
  int blocks_;
  Index first_key_ = 0;
  float largest_[4] = {minus_infinity(), minus_infinity(), minus_infinity(), minus_infinity()};
  float inverses_[4] = {};
  // Bit `row`: the guard makes its weights 0.
  u32 zeroed_ = 0;
  float chains_[kPanels][4][4] = {}, sums_[kPanels][4][4] = {};
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  FmaAttention<Problem>(problem).run();
}

}  // namespace isobit
