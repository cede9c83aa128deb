// Attention on Hopper at the tensor cores' full rate.
//
// Blocks are persistent. One warp walks the keys of tile after tile and keeps the pipelines of queries, keys and values
// filled through TMA. Each other warpgroup has 64 queries. It starts the scores of one block of keys together with the
// values of the block before, also across tiles, and takes the softmax while its own and the others' products run.
#pragma once

#include "cuda/attention_careful.cuh"
#include "cuda/tma.cuh"
#include "cuda/wgmma.cuh"

namespace isobit {

// kStages buffers in shared memory at kStart, each with kRows rows of kColumns values in swizzled panels of 64 columns.
// Its barriers lie at kBarriers. An object is one thread's place in it.
template <int kStart, int kStages, int kRows, int kColumns, int kBarriers>
class Pipeline {
 public:
  static constexpr int kPanels = (kColumns + 63) / 64, kPanelBytes = kRows * 128, kBytes = kPanels * kPanelBytes;
  static constexpr int kEnd = kStart + kStages * kBytes;

  static ISOBIT_INLINE void initialise(int readers) {
    for (Pipeline at; at.lap_ == 0; at.advance()) {
      at.full().initialise(1);
      at.empty().initialise(readers);
    }
  }

  ISOBIT_INLINE int stage() const { return stage_; }
  ISOBIT_INLINE u32 address() const { return memory() + kStart + stage_ * kBytes; }
  ISOBIT_INLINE void await_room() const { empty().wait(lap_ ^ 1); }
  ISOBIT_INLINE void await_data() const { full().wait(lap_); }

  ISOBIT_INLINE void load(const TensorMap& map, int column, int row, int start) const {
    full().arrive_expecting(kBytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      load_box(address() + panel * kPanelBytes, map, full(), column + 64 * panel, row, start);
  }

  ISOBIT_INLINE void release() {
    empty().arrive_for_warp();
    advance();
  }

  ISOBIT_INLINE void advance() {
    if (++stage_ < kStages) return;
    stage_ = 0;
    lap_ ^= 1;
  }

 private:
  static ISOBIT_INLINE u32 memory() { return shared_address(dynamic_shared_memory()); }
  ISOBIT_INLINE Barrier full() const { return {memory() + kBarriers + 16 * stage_}; }
  ISOBIT_INLINE Barrier empty() const { return {full().address + 8}; }

  int stage_ = 0;
  u32 lap_ = 0;
};

template <bool kFitsSharedMemory, int kStart, int kThreads, int kCount>
struct ShelfFor {
  using Type = LocalShelf<kCount>;
};
template <int kStart, int kThreads, int kCount>
struct ShelfFor<true, kStart, kThreads, kCount> {
  using Type = SharedShelf<kStart, kThreads>;
};

template <class Problem>
class HopperAttention {
 public:
  ISOBIT_INLINE HopperAttention(const Problem& problem) : problem_(problem) {}

  ISOBIT_INLINE void run(const TensorMap& q, const TensorMap& k, const TensorMap& v) const {
    const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
    if (warp == kConsumerWarps && elect_one()) {
      prefetch(q);
      prefetch(k);
      prefetch(v);
      Queries::initialise(kConsumerWarps);
      Keys::initialise(kConsumerWarps);
      Values::initialise(kConsumerWarps);
      publish_barriers();
    }
    __syncthreads();
    admit_next_kernel();
    wait_for_previous_kernel();
    if (warp >= kConsumerWarps) {
      if (kGroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kGroups == 2 ? 40 : 32));
      if (warp == kConsumerWarps) produce(q, k, v);
    } else {
      if (kGroups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kGroups == 2 ? 232 : 160));
      consume(warp);
    }
  }

 private:
  using Element = typename Problem::Element;
  using Block = Scores<Problem>;
  using Softmax = RunningSoftmax<Problem>;
  static constexpr int kRows = Problem::kRows, kKeys = Problem::kKeyBlock;
  static constexpr int kGroups = kRows / 64, kConsumerWarps = 4 * kGroups, kSums = (Problem::kWidth + 31) / 32 * 16;
  static constexpr int kNotes = Problem::kSharedBytes - 256;
  using Queries = Pipeline<0, Problem::kQueryStages, kRows, Problem::kDepth, kNotes + 64>;
  using Keys = Pipeline<Queries::kEnd, Problem::kKeyStages, kKeys, Problem::kDepth, kNotes + 128>;
  using Values = Pipeline<Keys::kEnd, Problem::kValueStages, kKeys, Problem::kWidth, kNotes + 192>;
  using Shelf = typename ShelfFor<Values::kEnd + 2 * kRows * kSums * 4 <= kNotes, Values::kEnd, 2 * kRows, kSums>::Type;
  static_assert(Values::kEnd <= kNotes && Problem::kKeyStages <= 4 && Problem::kValueStages <= 4);
  static_assert(Problem::kKeysTogether == 2 && !Problem::kTotalsByProduct, "TMA keeps the keys in order");

  // This block's tiles. Under a causal mask later queries take longer, so a block then takes a tile from the end of a
  // sequence and its mirror image from the start.
  class Tiles {
   public:
    ISOBIT_INLINE Tiles(const Problem& problem) : problem_(problem) {}

    ISOBIT_INLINE bool done() const { return number() >= count(); }
    ISOBIT_INLINE void advance() { ++taken_; }
    ISOBIT_INLINE int taken() const { return taken_; }
    ISOBIT_INLINE QueryTile tile() const {
      const Index stripe = quotient(number(), down()), place = number() - stripe * down();
      const Index row = !Problem::kSurveyed ? place : place % 2 == 0 ? down() - 1 - place / 2 : place / 2;
      const Index batch = quotient(stripe, across());
      return {batch, row * kRows, (stripe - batch * across()) * Problem::kWidth};
    }

   private:
    ISOBIT_INLINE Index down() const { return ceil_quotient(problem_.rows(), kRows); }
    ISOBIT_INLINE Index across() const { return ceil_quotient(problem_.columns(), Problem::kWidth); }
    ISOBIT_INLINE Index count() const { return problem_.batch() * across() * down(); }
    ISOBIT_INLINE Index number() const {
      const Index blocks = gridDim.x, block = blockIdx.x;
      return Problem::kSurveyed && count() > blocks ? 2 * (taken_ / 2 * blocks + block) + taken_ % 2
                                                    : taken_ * blocks + block;
    }

    const Problem& problem_;
    int taken_ = 0;
  };

  // The producer leaves a note with each stage of keys.
  static ISOBIT_INLINE int2& note(int stage) {
    return reinterpret_cast<int2*>(dynamic_shared_memory() + kNotes)[stage];
  }

  ISOBIT_INLINE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v) const {
    Queries queries;
    Keys keys;
    Values values;
    // Values are needed a step later than their keys, and are fetched in that order.
    int column = -1, row = 0, start = 0;
    const auto load_values = [&] {
      values.await_room();
      if (elect_one()) values.load(v, column, row, start);
      values.advance();
    };
    for (Tiles tiles(problem_); !tiles.done(); tiles.advance()) {
      const QueryTile tile = tiles.tile();
      queries.await_room();
      if (elect_one()) queries.load(q, 0, tile.row, problem_.q_start(tile.batch));
      queries.advance();
      KeyWalk<Problem, kRows> walk(problem_, tile);
      for (bool last = false; !last;) {
        const KeyBlock block = walk.next();
        keys.await_room();
        if (elect_one()) {
          note(keys.stage()) = {int(block.first), block.plain | block.opens_segment << 1 | block.last << 2};
          keys.load(k, 0, block.first, problem_.k_start(tile.batch));
        }
        keys.advance();
        if (column >= 0) load_values();
        column = tile.column, row = block.first, start = problem_.v_start(tile.batch);
        last = block.last;
      }
    }
    if (column >= 0) load_values();
  }

  static ISOBIT_INLINE KeyBlock await_keys(const Keys& keys) {
    keys.await_data();
    const int2 words = note(keys.stage());
    const int flags = __shfl_sync(~0U, words.y, 0);
    const bool plain = (!Problem::kBiased && Problem::kWholeBlocks) || (flags & 1) != 0;
    return {words.x, plain, Problem::kSegmentBlocks > 0 && (flags & 2) != 0, (flags & 4) != 0};
  }

  // The warpgroups start their products in turn, so that one's softmax falls beside the others' products.
  static ISOBIT_INLINE void await_turn(int group) {
    if (kGroups > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }
  static ISOBIT_INLINE void pass_turn(int group) {
    if (kGroups > 1) asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 == kGroups ? 1 : 2 + group) : "memory");
  }

  // Queries in registers leave shared memory to the keys, and their stage to the next tile's.
  using HeldQueries = Array<u32, 4>[Problem::kHoldsQueries ? (Problem::kDepth + 15) / 16 : 1];

  static ISOBIT_INLINE void take_queries(int warp, const Queries& queries, HeldQueries& held) {
    queries.await_data();
    if constexpr (Problem::kHoldsQueries) {
      const int row = 16 * warp + threadIdx.x % 16;
      const u8* start = dynamic_shared_memory() + queries.stage() * Queries::kBytes + row * 128;
#pragma unroll
      for (int d = 0; d < Problem::kDepth; d += 16) {
        const int chunk = (d % 64 / 8 + threadIdx.x % 32 / 16) ^ row % 8;
        held[d / 16] = load_matrices(reinterpret_cast<const u16*>(start + d / 64 * Queries::kPanelBytes + chunk * 16));
      }
    }
  }

  static ISOBIT_INLINE void start_scores(int group, const Queries& queries, const HeldQueries& held, const Keys& keys,
                                         float (&scores)[kKeys / 2]) {
    const u64 q = describe_tile<128>(queries.address() + group * 64 * 128), k = describe_tile<128>(keys.address());
    begin_products();
#pragma unroll
    for (int d = 0; d < Problem::kDepth; d += 16) {
      const u64 terms = k + (d / 64 * Keys::kPanelBytes + d % 64 * 2) / 16;
      if constexpr (Problem::kHoldsQueries) {
        multiply_held<false>(Element(), scores, held[d / 16], terms, d > 0);
      } else {
        multiply_tiles(Element(), scores, q + (d / 64 * Queries::kPanelBytes + d % 64 * 2) / 16, terms, d > 0);
      }
    }
    commit_products();
  }

  static ISOBIT_INLINE void start_values(const Values& values, typename Softmax::Rounded& weights,
                                         float (&sums)[kSums]) {
    const u64 v = describe_tile<128>(values.address(), Values::kPanelBytes);
    values.await_data();
    pin(sums);
#pragma unroll
    for (Array<u32, 4>& sixteen : weights) pin(sixteen);
    begin_products();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) multiply_held<true>(Element(), sums, weights[i], v + i * 16 * 128 / 16, true);
    commit_products();
  }

  ISOBIT_INLINE void to_scores(QueryTile warp, KeyBlock block, float (&products)[kKeys / 2]) const {
    if (block.plain) return Block::from_plain(problem_, products);
    if (Problem::kBiased && KeyWalk<Problem, kRows>::is_whole(problem_, block.first))
      return Block::template from_biased<true>(problem_, warp, block.first, products);
    Block::template from_biased<false>(problem_, warp, block.first, products);
  }

  // A short kernel would otherwise wait for a mask of keys after its first product.
  ISOBIT_INLINE void warm_up_bias(QueryTile warp) const {
    if (!Problem::kShifted || problem_.keys() == 0) return;
    float bias;
    problem_.bias(warp.batch, smaller(warp.row, problem_.rows() - 1),
                  smaller(threadIdx.x % 32 * 8, problem_.keys() - 1), &bias);
    // The test only keeps the load alive.
    if (to_bits(bias) == 0x7f800001) __nanosleep(0);
  }

  ISOBIT_INLINE void consume(int warp) const {
    const int group = warp / 4;
    const auto own_part = [&](const Tiles& tiles) {
      const QueryTile tile = tiles.tile();
      return QueryTile{tile.batch, tile.row + 16 * warp, tile.column};
    };
    Queries queries;
    Keys keys;
    Values values;
    Tiles tiles(problem_);
    if (tiles.done()) return;
    QueryTile tile = own_part(tiles);
    HeldQueries held;
    Softmax softmax;
    Shelf shelf;
    EarlierSegments<Problem, Shelf> earlier(shelf);
    float scores[kKeys / 2], sums[kSums] = {};
    typename Softmax::Rounded weights;
    // One bit for each tile that must be done again carefully. A tile that shares it only loses time.
    u32 doubtful = 0;
    const auto finish = [&](QueryTile done, int number, const RowTotals& rows) {
      if (may_hold_masked_values<Problem>(sums)) doubtful |= 1U << number % 32;
      finish_rows(problem_, done, rows, sums);
    };
    const auto take_scores = [&](KeyBlock block, bool opens_tile) {
      pin(scores);
      keys.release();
      if (Problem::kHoldsQueries ? opens_tile : block.last) queries.release();
      to_scores(tile, block, scores);
    };

    if (group == kGroups - 1) pass_turn(group);
    warm_up_bias(tile);
    take_queries(warp, queries, held);
    KeyBlock block = await_keys(keys);
    start_scores(group, queries, held, keys, scores);
    await_products<0>();
    take_scores(block, true);
    softmax.weigh(problem_, AllPresent(), scores);
    softmax.round(AllPresent(), scores, weights);
    for (;;) {
      const bool opens_tile = block.last;
      const QueryTile previous = tile;
      if (opens_tile) {
        tiles.advance();
        if (tiles.done()) break;
        tile = own_part(tiles);
        take_queries(warp, queries, held);
      }
      block = await_keys(keys);
      const bool afresh = opens_tile || block.opens_segment;
      RowTotals rows;
      if (afresh) rows = softmax.close();
      await_turn(group);
      start_scores(group, queries, held, keys, scores);
      start_values(values, weights, sums);
      pass_turn(group);
      await_products<1>();
      take_scores(block, opens_tile);
      const Array<float, 2> corrections = softmax.weigh(problem_, AllPresent(), scores);
      // This returns at once. But it ends a basic block, which keeps the assembler from moving the next wait up.
      pin(scores);
      values.await_data();
      await_products<0>();
      pin(sums);
      values.release();
      softmax.round(AllPresent(), scores, weights);
      if (afresh) {
        earlier.add_to(rows, sums);
        if (opens_tile) finish(previous, tiles.taken() - 1, rows);
        if (!opens_tile) earlier.keep(rows, sums);
        clear(sums);
      } else {
        rescale(sums, corrections);
      }
    }
    start_values(values, weights, sums);
    RowTotals rows = softmax.close();
    await_products<0>();
    pin(sums);
    earlier.add_to(rows, sums);
    finish(tile, tiles.taken() - 1, rows);

    if constexpr (Problem::kHides) {
      for (Tiles again(problem_); doubtful != 0 && !again.done(); again.advance()) {
        tile = own_part(again);
        if ((doubtful >> again.taken() % 32 & 1) != 0 && tile.row < problem_.rows())
          CarefulAttention<Problem>(problem_, tile).run();
      }
    }
  }

  const Problem& problem_;
};

template <class Problem>
ISOBIT_INLINE void run(const Problem& problem, const TensorMap& q, const TensorMap& k, const TensorMap& v) {
  HopperAttention<Problem>(problem).run(q, k, v);
}

}  // namespace isobit
