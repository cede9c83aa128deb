// Where the tokens and the keys of paged attention lie.
//
// Problem: Element, kDepth, kHeads, kSharedHeads, kPageSize, kWindow; tokens(), sequences(), pages(), table_width();
// queries(), table(), starts(), pasts(), result(); key_row(page, row, head) and value_row(page, row, head).
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// Up to kTokens adjacent tokens of one sequence. With kEarly the kernel before may still write the tables.
template <class Problem, int kTokens, bool kEarly = false>
class TokenTile {
 public:
  // A sequence's tiles are numbered from its start / kTokens, plus its own number unless a tile is one token. Some
  // numbers therefore have no token. The lanes of a warp must call this together.
  ISOBIT_INLINE TokenTile(const Problem& problem, Index number) : problem_(problem) {
    Index begun = 0;
#pragma unroll 4
    for (Index first = 0; first < problem.sequences(); first += 32) {
      const Index sequence = first + threadIdx.x % 32;
      begun += __popc(__ballot_sync(~0U, sequence < problem.sequences() && first_tile_of(sequence) <= number));
    }
    const Index sequence = larger(begun - 1, 0);
    const Index skipped = larger(number - first_tile_of(sequence), 0) * kTokens;
    first_token_ = start_of(sequence) + skipped;
    tokens_ = int(larger(smaller(start_of(sequence + 1) - first_token_, kTokens), 0));
    first_position_ = int(smaller(larger(read(problem.pasts() + sequence), 0), capacity()) + skipped);
    pages_ = problem.table() + sequence * problem.table_width();
  }

  ISOBIT_INLINE int tokens() const { return tokens_; }
  // The keys that one of them sees.
  ISOBIT_INLINE int end_for(int token) const { return int(smaller(first_position_ + token + 1, capacity())); }
  ISOBIT_INLINE int begin_for(int token) const {
    return Problem::kWindow == 0 ? 0 : int(larger(end_for(token) - Problem::kWindow, 0));
  }
  // The row of the queries and of the result.
  ISOBIT_INLINE Index row_of(int token, int head) const { return (first_token_ + token) * Problem::kHeads + head; }

  ISOBIT_INLINE Index page_of(u32 key) const {
    return smaller(larger(read(pages_ + key / Problem::kPageSize), 0), problem_.pages() - 1);
  }
  ISOBIT_INLINE auto key(Index page, u32 key, int head) const {
    return problem_.key_row(page, key % Problem::kPageSize, head);
  }
  ISOBIT_INLINE auto value(Index page, u32 key, int head) const {
    return problem_.value_row(page, key % Problem::kPageSize, head);
  }

 private:
  // An early read must leave nothing in the first-level cache.
  static ISOBIT_INLINE i32 read(const i32* number) { return kEarly ? __ldcg(number) : *number; }
  ISOBIT_INLINE Index capacity() const { return problem_.table_width() * Problem::kPageSize; }
  ISOBIT_INLINE Index start_of(Index sequence) const {
    if (sequence >= problem_.sequences()) return problem_.tokens();
    return smaller(larger(read(problem_.starts() + sequence), 0), problem_.tokens());
  }
  ISOBIT_INLINE Index first_tile_of(Index sequence) const {
    return kTokens == 1 ? start_of(sequence) : quotient(start_of(sequence), Index(kTokens)) + sequence;
  }

  const Problem& problem_;
  const i32* pages_;
  Index first_token_;
  int tokens_, first_position_;
};

}  // namespace isobit
