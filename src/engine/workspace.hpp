// The limit on a context's inner tensors, which its runner shares with those of its loops and branches.
#pragma once

#include <exception>

#include "engine/arena.hpp"

namespace isobit::engine {

class Workspace {
 public:
  /// The blocks would pass the limit.
  struct Exceeded : std::exception {
    explicit Exceeded(std::int64_t bytes) : needed(bytes) {}
    std::int64_t needed;
  };

  /// 0 for no limit. If there are several blocks, room to spare in one could be what another lacks.
  Workspace(std::int64_t limit, bool has_one_block) : limit_(limit), has_one_block_(has_one_block) {}

  [[nodiscard]] std::int64_t limit() const { return limit_; }
  /// Whether releasing every block could make room for a run that does not fit.
  [[nodiscard]] bool may_hold_spare() const { return used_ > 0 && !has_one_block_; }

  /// As Block::reserve. Throws Exceeded.
  void reserve(Block& block, std::int64_t bytes, const schedule::Backend& backend, Stream stream,
               std::int64_t expected = 0) {
    if (limit_ == 0 || block.holds(bytes)) return block.reserve(bytes, backend, stream, expected);
    const std::int64_t others = used_ - block.size();
    if (bytes > limit_ - others) throw Exceeded(others + bytes);
    used_ = others;  // The block lets go of its memory first, also if it then gets none.
    block.reserve(bytes, backend, stream, expected, has_one_block_ ? limit_ : 0);
    used_ += block.size();
  }

  void release(Block& block) {
    if (limit_ != 0) used_ -= block.size();
    block.release();
  }

 private:
  std::int64_t limit_, used_ = 0;
  bool has_one_block_;
};

}  // namespace isobit::engine
