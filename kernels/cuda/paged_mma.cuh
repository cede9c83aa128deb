// Paged attention on tensor cores, with the bits of attention.cuh. A block takes kTokens tokens of one sequence, with
// all the heads that share one head of the cache as its rows, so it reads those keys once. Each warp has 16 rows, and
// any further warps do the copying.
//
// With kSplits a block takes one token and one segment of its keys, and paged_merge.cuh follows if there are several.
// Then kTeam warps may share its rows.
//
// Problem: as in paged.cuh and attention_softmax.cuh; kRows, kTokens, kKeyStages, kSplits, kTeam, kSegmentKeys,
// kSegmentPitch, segments(), segment_sums().
#pragma once

#include "cuda/async_copy.cuh"
#include "cuda/attention_careful.cuh"
#include "cuda/paged.cuh"
#include "cuda/paged_team_products.cuh"

namespace isobit {

// A tile in one shared head, as a problem of ordinary attention whose bias is the causal mask.
template <class Paged>
struct TileProblem : Paged {
  static constexpr int kGroup = Paged::kHeads / Paged::kSharedHeads, kWidth = Paged::kDepth;
  static constexpr int kKeysTogether = Paged::kTotalsByProduct ? 4 : 2, kBiasLanes = 1;
  static constexpr bool kBiased = true, kHides = true, kShifted = false, kSurveyed = false, kWholeBlocks = false;
  static constexpr int kSurveyCell = 64, kSomeVisible = 1, kSomeBiased = 2;
  static_assert(Paged::kTokens * kGroup <= Paged::kRows);

  TokenTile<Paged, Paged::kTokens> tile;
  int head;

  ISOBIT_INLINE Index rows() const { return tile.tokens() * kGroup; }
  ISOBIT_INLINE Index columns() const { return kWidth; }
  ISOBIT_INLINE Index keys() const { return tile.end_for(tile.tokens() - 1); }
  ISOBIT_INLINE i64 first_key(Index) const { return 0; }
  ISOBIT_INLINE u32 survey(Index, Index, Index) const { return kSomeVisible | kSomeBiased; }
  static ISOBIT_INLINE int token_of(Index row) { return Paged::kTokens == 1 ? 0 : u32(row) / kGroup; }
  ISOBIT_INLINE Index row_of(Index row) const { return tile.row_of(token_of(row), head * kGroup + u32(row) % kGroup); }

  ISOBIT_INLINE const u16* q(Index, Index row) const { return this->queries() + row_of(row) * kWidth; }
  ISOBIT_INLINE const u16* k(Index, Index key) const { return tile.key(tile.page_of(key), key, head); }
  ISOBIT_INLINE const u16* v(Index, Index key) const { return tile.value(tile.page_of(key), key, head); }
  ISOBIT_INLINE void bias(Index, Index row, Index key, float* terms) const {
    const int token = token_of(row);
    terms[0] = int(key) >= tile.begin_for(token) && int(key) < tile.end_for(token) ? 0 : minus_infinity();
  }
  ISOBIT_INLINE int fetch(Index, Index, Index) const { return 0; }
  ISOBIT_INLINE void finish(Index, Index row, Index vector, int, const float* four) const {
    Packed<typename Paged::Element, 4>::store(this->result(), row_of(row) * kWidth + vector * 4, true, four);
  }
};

template <class Problem>
class PagedAttention {
 public:
  ISOBIT_INLINE PagedAttention(const Problem& problem, int segment)
      : problem_(problem),
        segment_(segment),
        number_(__shfl_sync(~0U, threadIdx.x / 32, 0)),
        warp_{0, number_ / kTeam * 16, number_ % kTeam * (kDepth / kTeam)},
        products_(kTeam > 1 ? number_ : warp_.row),
        begin_(problem.tile.begin_for(0)),
        end_(problem.keys()) {
    if (!Problem::kSplits) return;
    begin_ = larger(begin_, segment * Problem::kSegmentKeys);
    end_ = smaller(end_, (segment + 1) * Problem::kSegmentKeys);
  }

  ISOBIT_INLINE void run() {
    const bool multiplies = warp_.row < problem_.rows();
    const int start = begin_ / kKeys * kKeys, steps = begin_ < end_ ? (end_ - start + kKeys - 1) / kKeys : 0;
    const auto load_step = [&](int step) {
      const int first = start + step * kKeys;
      if (step < steps && copier() >= 0) {
        if (kLoadsByPages && first >= begin_ && first + kKeys <= end_) {
          load_whole_block(first, step % kStages);
        } else {
          load_block(first, step % kStages);
        }
      }
      commit_copies();
    };
    if (steps > 0 && copier() >= 0) {
      load_queries();
      // Later steps then find their pages in the first-level cache. The test only keeps the load alive.
      const int key = smaller(start + copier() * Problem::kPageSize, end_ - 1);
      if (Problem::kSplits && problem_.tile.page_of(key) == 0x7fffffff) __nanosleep(0);
    }
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) load_step(step);

    LocalShelf<Products::kSums> shelf;
    EarlierSegments<Problem, decltype(shelf)> earlier(shelf);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (kStages == 1) {
        __syncthreads();
        load_step(step);
      }
      await_copies<kStages == 1 ? 0 : kStages - 2>();
      if (kStages > 1) load_step(step + kStages - 1);
      if (!multiplies) continue;
      if (step == 0) products_.take_queries();
      const int first = start + step * kKeys;
      if constexpr (Problem::kSegmentBlocks > 0) {
        if (step > 0 && first % Problem::kSegmentKeys == 0) {
          RowTotals rows = softmax_.close();
          earlier.add_to(rows, sums_);
          earlier.keep(rows, sums_);
          clear(sums_);
        }
      }
      const int first_token = Problem::token_of(warp_.row);
      const int last_token = Problem::token_of(smaller(warp_.row + 16, problem_.rows()) - 1);
      if (first >= problem_.tile.begin_for(last_token) && first + kKeys <= problem_.tile.end_for(first_token)) {
        add_block<true>(first, step % kStages);
      } else if (first < problem_.tile.end_for(last_token)) {
        add_block<false>(first, step % kStages);
      }
    }
    if (!multiplies) return;

    RowTotals rows = softmax_.close();
    earlier.add_to(rows, sums_);
    if (Problem::kSplits && problem_.segments() > 1) return store_segment(rows);
    // The keys that a single token does not see are not loaded.
    if constexpr (Problem::kTokens > 1) {
      if (may_hold_masked_values<Problem>(sums_)) return CarefulAttention<Problem>(problem_, warp_).run();
    }
    finish_rows(problem_, warp_, rows, sums_);
  }

 private:
  using Memory = WarpProducts<Problem>;
  using Products = typename ProductsFor<Problem>::Type;
  using Block = Scores<Problem>;
  static constexpr int kKeys = Problem::kKeyBlock, kStages = Problem::kKeyStages, kDepth = Problem::kDepth;
  static constexpr int kTeam = Problem::kTeam, kMultipliers = 2 * Problem::kRows * kTeam;
  static constexpr int kCopiers = Problem::kThreads - (Problem::kThreads > kMultipliers ? kMultipliers : 0);
  static_assert(kTeam == 1 || (Problem::kSplits && Problem::kTokens * Problem::kGroup <= 8));
  // The copies of 16 bytes in a row, which is filled up to whole sixteens with zeros.
  static constexpr int kAcross = (kDepth + 15) / 16 * 2;

  // The lines that the copiers take at once.
  static constexpr int kLines = kCopiers / kAcross;
  static constexpr bool kLoadsByPages = kDepth % 16 == 0 && kCopiers % kAcross == 0 && Problem::kKeysTogether == 2 &&
                                        Problem::kPageSize % kLines == 0 && kKeys % Problem::kPageSize == 0;

  // Negative for a thread that does not copy.
  static ISOBIT_INLINE int copier() { return int(threadIdx.x) - (Problem::kThreads - kCopiers); }

  ISOBIT_INLINE void load_queries() const {
    for (u32 number = copier(); number < Problem::kRows * kAcross; number += kCopiers) {
      const int row = number / kAcross, column = number % kAcross * 8;
      const bool inside = row < problem_.rows() && column < kDepth;
      copy_async<16>(Memory::q_at(row, column), problem_.q(0, inside ? row : 0) + (inside ? column : 0),
                     inside ? 16 : 0);
    }
  }

  // The pages of several copies are looked up together, since no load may pass a copy.
  ISOBIT_INLINE void load_block(int first, int stage) const {
    constexpr int kCopies = (kKeys * kAcross + kCopiers - 1) / kCopiers, kTogether = kCopies < 8 ? kCopies : 8;
    const auto number_of = [&](int copy) { return u32(copy * kCopiers + copier()); };
    const auto key_of = [&](int copy) { return first + Block::key_at(number_of(copy) / kAcross); };
    const auto clamped = [&](int key) { return key < begin_ ? begin_ : key < end_ ? key : end_ - 1; };
#pragma unroll 1
    for (int done = 0; done < kCopies; done += kTogether) {
      int pages[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) pages[i] = int(problem_.tile.page_of(clamped(key_of(done + i))));
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int line = number_of(done + i) / kAcross, column = number_of(done + i) % kAcross * 8;
        if (kKeys * kAcross % (kTogether * kCopiers) != 0 && line >= kKeys) break;
        const int key = clamped(key_of(done + i)), at = kDepth % 16 == 0 || column < kDepth ? column : 0;
        const int bytes = key == key_of(done + i) && at == column ? 16 : 0;
        copy_async<16>(Memory::k_at(stage, line, column), problem_.tile.key(pages[i], key, problem_.head) + at, bytes);
        copy_async<16>(Memory::v_at(stage, line, column), problem_.tile.value(pages[i], key, problem_.head) + at,
                       bytes);
      }
    }
  }

  // The same where no key is missing, with far fewer instructions. A thread keeps its place within the pages.
  ISOBIT_INLINE void load_whole_block(int first, int stage) const {
    constexpr int kPageSize = Problem::kPageSize, kPages = kLoadsByPages ? kKeys / kPageSize : 1;
    const int own = u32(copier()) / kAcross, column = u32(copier()) % kAcross * 8;
    int pages[kPages];
#pragma unroll
    for (int i = 0; i < kPages; ++i) pages[i] = int(problem_.tile.page_of(first + i * kPageSize));
#pragma unroll
    for (int line = 0; line < kPages * kPageSize; line += kLines) {
      const int page = pages[line / kPageSize], row = line % kPageSize + own;
      copy_async<16>(Memory::k_at(stage, line + own, column), problem_.key_row(page, row, problem_.head) + column, 16);
      copy_async<16>(Memory::v_at(stage, line + own, column), problem_.value_row(page, row, problem_.head) + column,
                     16);
    }
  }

  // In a plain block, each of the warp's rows sees every key.
  template <bool kPlain>
  ISOBIT_INLINE void add_block(int first, int stage) {
    const auto present = [&](int sixteen) { return kPlain || sixteen == 0 || first + sixteen * 16 < end_; };
    float scores[kKeys / 2];
    products_.score(stage, present, scores);
    Block::from_plain(problem_, scores);
    if (!kPlain) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        float bias;
        problem_.bias(0, smaller(warp_.row + threadIdx.x % 32 / 4 + half_of(i) * 8, problem_.rows() - 1),
                      first + Block::key_of(i), &bias);
        if (bias != 0) scores[i] = bias;
      }
    }
    if constexpr (Problem::kTokens * Problem::kGroup <= 8) {
      // The lower rows are not used. Equal scores there let the compiler drop half of the softmax.
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = half_of(i) == 0 ? scores[i] : 0;
    }
    rescale(sums_, softmax_.weigh(problem_, present, scores));
    typename RunningSoftmax<Problem>::Rounded weights;
    softmax_.round(present, scores, weights);
    products_.add_values(stage, present, weights, sums_);
  }

  ISOBIT_INLINE void store_segment(const RowTotals& rows) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Index row = warp_.row + lane / 4 + half * 8;
      if (row >= problem_.rows()) continue;
      float2* pairs = reinterpret_cast<float2*>(
          problem_.segment_sums() + (problem_.row_of(row) * problem_.segments() + segment_) * Problem::kSegmentPitch);
#pragma unroll
      for (int i = 0; i < kDepth / kTeam / 8; ++i)
        pairs[warp_.column / 2 + i * 4 + lane % 4] = {sums_[i * 4 + 2 * half], sums_[i * 4 + 2 * half + 1]};
      if (lane % 4 == 0 && warp_.column == 0) pairs[kDepth / 2] = {rows.offsets[half], rows.totals[half]};
    }
  }

  const Problem& problem_;
  int segment_, number_;
  QueryTile warp_;
  Products products_;
  // The keys of this block of threads.
  int begin_, end_;
  RunningSoftmax<Problem> softmax_;
  float sums_[Products::kSums] = {};
};

// Starts moving a segment's first keys and values into the second-level cache, while the kernels before still run.
// The tables may not have been written yet, which would only fetch other pages.
template <class Problem>
ISOBIT_INLINE void fetch_early(const Problem& problem, Index token, int head, int segment) {
  constexpr int kLine = 64, kLines = (Problem::kDepth + kLine - 1) / kLine;
  constexpr int kKeysOfAll = (16 << 20) / (4 * Problem::kDepth);
  const TokenTile<Problem, 1, true> tile(problem, token);
  if (tile.tokens() == 0) return;
  const int begin = larger(tile.begin_for(0), segment * Problem::kSegmentKeys);
  const int end =
      smaller(smaller(tile.end_for(0), (segment + 1) * Problem::kSegmentKeys), begin + kKeysOfAll / int(gridDim.x));
#pragma unroll 4
  for (int key = begin + threadIdx.x; key < end; key += Problem::kThreads) {
    const Index page = tile.page_of(key);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(tile.key(page, key, head) + line * kLine));
      asm volatile("prefetch.global.L2 [%0];" ::"l"(tile.value(page, key, head) + line * kLine));
    }
  }
}

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem) {
  // A prompt's last tokens take longest, so they start first.
  const u32 block = gridDim.x - 1 - blockIdx.x, rest = block / Problem::kSharedHeads;
  const u32 segments = u32(problem.segments());
  admit_next_kernel();
#if ISOBIT_OVERLAP_LAUNCHES
  if constexpr (Problem::kSplits) fetch_early(problem, rest / segments, block % Problem::kSharedHeads, rest % segments);
#endif
  wait_for_previous_kernel();
  const TileProblem<Problem> own{problem, {problem, Index(rest / segments)}, int(block % Problem::kSharedHeads)};
  if (own.rows() > 0) PagedAttention<TileProblem<Problem>>(own, rest % segments).run();
}

}  // namespace isobit
