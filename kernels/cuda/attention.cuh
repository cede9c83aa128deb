// Attention in which every thread copies and multiplies, for short sequences and for GPUs before Hopper. Each warp has
// 16 queries.
//
// `Products` lays out shared memory and takes the two products: see attention_mma.cuh and attention_wgmma.cuh.
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/attention_careful.cuh"

namespace isobit {

template <class Problem, class Products>
class Attention {
 public:
  ISOBIT_INLINE Attention(const Problem& problem)
      : problem_(problem),
        warp_row_(__shfl_sync(~0U, threadIdx.x / 32 * 16, 0)),
        products_(warp_row_),
        tile_(tile_of_block<kRows>(problem)) {}

  ISOBIT_INLINE void run() {
    // Warps past the last query only help with the copies, and with the products of those that they work with.
    const bool multiplies = tile_.row + (warp_row_ & -Products::kRowsTogether) < problem_.rows();
    admit_next_kernel();
    wait_for_previous_kernel();
    load_rows<Problem::kDepth, kRows>(
        problem_.rows(), Problem::kDepth, [&](int row) { return tile_.row + row; },
        [&](Index row) { return problem_.q(tile_.batch, row); },
        [](int row, int column) { return Products::q_at(row, column); });
    Walk walk(problem_, tile_), ahead = walk;
    bool loaded_all = false;
    const auto load_next = [&](int stage) {
      if (!loaded_all) loaded_all = load_block(ahead.next(), stage);
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) load_next(stage);
    LocalShelf<Products::kSums> shelf;
    EarlierSegments<Problem, decltype(shelf)> earlier(shelf);
    bool last = false;
#pragma unroll 1
    for (u32 step = 0; !last; ++step) {
      if (kStages == 1 && step > 0) {
        __syncthreads();
        load_next(0);
      }
      if (step == 0) await_own_copies<kStages - 1>();
      if (step > 0) await_own_copies<kStages == 1 ? 0 : kStages - 2>();
      Products::publish_copies();
      __syncthreads();
      if (kStages > 1 && step > 0) load_next((step - 1) % kStages);
      const KeyBlock block = walk.next();
      last = block.last;
      if (!multiplies) continue;
      if (step == 0) products_.take_queries();
      if (block.opens_segment) {
        RowTotals rows = softmax_.close();
        earlier.add_to(rows, sums_);
        earlier.keep(rows, sums_);
        clear(sums_);
      }
      if (Walk::is_whole(problem_, block.first)) {
        add_block<true>(block, step);
      } else {
        add_block<false>(block, step);
      }
    }
    if (!has_queries()) return;
    RowTotals rows = softmax_.close();
    earlier.add_to(rows, sums_);
    if constexpr (Problem::kHides) {
      if (may_hold_masked_values<Problem>(sums_)) return CarefulAttention<Problem>(problem_, own_part()).run();
    }
    finish_rows(problem_, own_part(), rows, sums_);
  }

 private:
  static constexpr int kKeys = Problem::kKeyBlock, kRows = Problem::kRows, kStages = Problem::kKeyStages;
  using Walk = KeyWalk<Problem, kRows>;
  using Block = Scores<Problem>;

  ISOBIT_INLINE QueryTile own_part() const { return {tile_.batch, tile_.row + warp_row_, tile_.column}; }
  ISOBIT_INLINE bool has_queries() const { return own_part().row < problem_.rows(); }

  // Rows outside [0, end) become zeros, and so do the columns from `length` to the next multiple of 16 above kLength.
  template <int kLength, int kCount, class Choose, class Source, class Target>
  static ISOBIT_INLINE void load_rows(Index end, Index length, Choose choose, Source source, Target target) {
    constexpr int kAcross = (kLength + 15) / 16 * 2;
#pragma unroll(kCount* kAcross <= 16 * Problem::kThreads ? 16 : 4)
    for (int done = 0; done < kCount * kAcross; done += Problem::kThreads) {
      const u32 number = done + threadIdx.x;
      const int line = number / kAcross, column = number % kAcross * 8;
      const Index row = choose(line);
      const bool inside = row >= 0 && row < end && column < length;
      if (kCount * kAcross % Problem::kThreads == 0 || line < kCount)
        copy_async<16>(target(line, column), source(inside ? row : 0) + (inside ? column : 0), inside ? 16 : 0);
    }
  }

  // Returns whether it was the last.
  ISOBIT_INLINE bool load_block(KeyBlock block, int stage) {
    const auto key = [&](int line) { return block.first + Block::key_at(line); };
    load_rows<Problem::kDepth, kKeys>(
        problem_.keys(), Problem::kDepth, key, [&](Index row) { return problem_.k(tile_.batch, row); },
        [&](int line, int column) { return Products::k_at(stage, line, column); });
    load_rows<Problem::kWidth, kKeys>(
        problem_.keys(), problem_.columns() - tile_.column, key,
        [&](Index row) { return problem_.v(tile_.batch, row) + tile_.column; },
        [&](int line, int column) { return Products::v_at(stage, line, column); });
    return block.last;
  }

  // Keys past the end have weights of zero, so the work on whole sixteens of them is left out.
  template <bool kWhole>
  ISOBIT_INLINE void add_block(KeyBlock block, u32 step) {
    const auto present = [&](int sixteen) {
      return kWhole || sixteen == 0 || block.first + sixteen * 16 < problem_.keys();
    };
    const bool plain = kWhole && (!Problem::kBiased || (Problem::kSurveyed && block.plain));
    // Where registers allow, the bias is on its way while the product runs.
    constexpr bool kFetchesEarly = !Problem::kSurveyed && kKeys + 2 * Products::kSums <= 192;
    float biases[kKeys / 2], scores[kKeys / 2];
    if (kFetchesEarly && !plain)
      Block::template each_bias<kWhole>(problem_, own_part(), block.first, present,
                                        [&](int i, float bias) { biases[i] = bias; });
    products_.score(step % kStages, present, scores);

    typename RunningSoftmax<Problem>::Rounded weights = {};
    if (Products::kRowsTogether == 16 || has_queries()) {
      const auto add_bias = [&](int i, float bias) {
        scores[i] = Block::template biased<kWhole>(problem_, block.first, i, scores[i], bias);
      };
      if (plain) {
        Block::from_plain(problem_, scores);
      } else if (kFetchesEarly) {
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) {
          if (present(i / 8)) add_bias(i, biases[i]);
        }
      } else {
        Block::template each_bias<kWhole>(problem_, own_part(), block.first, present, add_bias);
      }
      const Array<float, 2> corrections = softmax_.weigh(problem_, present, scores);
      if (step > 0) rescale(sums_, corrections);
      softmax_.round(present, scores, weights);
    }
    products_.add_values(step % kStages, present, weights, sums_);
  }

  const Problem& problem_;
  int warp_row_;
  Products products_;
  QueryTile tile_;
  RunningSoftmax<Problem> softmax_;
  float sums_[Products::kSums] = {};
};

}  // namespace isobit
