// A context's memory for inner tensors, which its runners share: those of its profiles, its loops and its branches.
#pragma once

#include <deque>
#include <exception>
#include <optional>

#include "schedule/backend.hpp"

namespace isobit::engine {

/// Bytes in a back end's memory. It only grows, and loses its content when it does.
class Block {
 public:
  [[nodiscard]] char* data() const { return memory_.as<char>(); }
  [[nodiscard]] const std::shared_ptr<void>& owner() const { return memory_.owner; }
  [[nodiscard]] std::int64_t size() const { return data() == nullptr ? 0 : memory_.shape[0]; }
  [[nodiscard]] bool holds(std::int64_t bytes) const { return data() != nullptr && bytes <= size(); }

  /// Makes room for `bytes`. If it must grow and there is memory enough, it grows by half or to `expected`, so that
  /// rising sizes allocate rarely; but never beyond `limit` for that reason. With one, no pool keeps what it lets go.
  void reserve(std::int64_t bytes, const schedule::Backend& backend, Stream stream, std::int64_t expected = 0,
               std::optional<std::int64_t> limit = {});
  void release() { memory_ = {}; }

 private:
  Tensor memory_;
};

class Workspace {
 public:
  /// The blocks would pass the limit.
  struct Exceeded : std::exception {
    explicit Exceeded(std::int64_t bytes) : needed(bytes) {}
    std::int64_t needed;
  };

  /// `limit` is 0 for none. `expected` are the bytes that the main block is to take at once.
  Workspace(const schedule::Backend& backend, std::size_t limit, std::int64_t expected = 0);

  /// Every run starts in this block, whichever plan it follows.
  [[nodiscard]] Block& main_block() { return blocks_.front(); }
  /// It lives as long as the workspace.
  [[nodiscard]] Block& add_block() { return blocks_.emplace_back(); }

  [[nodiscard]] std::int64_t limit() const { return limit_; }
  /// The most bytes that a block may take ahead of need. Under a limit, one of several could take what another lacks.
  [[nodiscard]] std::int64_t most_ahead() const;
  /// Whether release() could make room for a run that does not fit.
  [[nodiscard]] bool may_hold_spare() const { return used_ > 0 && blocks_.size() > 1; }

  /// As Block::reserve. Throws Exceeded.
  void reserve(Block& block, std::int64_t bytes, Stream stream);
  /// Gives back the memory of every block.
  void release();

 private:
  const schedule::Backend& backend_;
  std::int64_t limit_, expected_, used_ = 0;
  std::deque<Block> blocks_;
};

}  // namespace isobit::engine
