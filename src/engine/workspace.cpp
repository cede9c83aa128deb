#include "engine/workspace.hpp"

#include <algorithm>
#include <limits>

namespace isobit::engine {
namespace {

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

}  // namespace

void Block::reserve(std::int64_t bytes, const schedule::Backend& backend, Stream stream, std::int64_t expected,
                    std::optional<std::int64_t> limit) {
  if (holds(bytes)) return;
  const std::int64_t wanted = bytes <= expected ? expected : size() + size() / 2;
  const std::int64_t generous = std::min(wanted, limit.value_or(wanted));
  release();
  try {
    memory_ = backend.allocate_workspace(std::max(bytes, generous), stream, limit.has_value());
  } catch (const Error&) {
    if (generous <= bytes) throw;
    memory_ = backend.allocate_workspace(bytes, stream, limit.has_value());
  }
}

Workspace::Workspace(const schedule::Backend& backend, std::size_t limit, std::int64_t expected)
    : backend_(backend),
      limit_(static_cast<std::int64_t>(std::min<std::size_t>(limit, kUnlimited))),
      expected_(expected),
      blocks_(1) {}

std::int64_t Workspace::most_ahead() const {
  if (limit_ == 0) return kUnlimited;
  return blocks_.size() == 1 ? limit_ : 0;
}

void Workspace::reserve(Block& block, std::int64_t bytes, Stream stream) {
  if (block.holds(bytes)) return;
  const std::int64_t expected = &block == &main_block() ? expected_ : 0;
  if (limit_ == 0) return block.reserve(bytes, backend_, stream, expected);
  const std::int64_t others = used_ - block.size();
  if (bytes > limit_ - others) throw Exceeded(others + bytes);
  used_ = others;  // The block lets go of its memory first, also if it then gets none.
  block.reserve(bytes, backend_, stream, expected, most_ahead());
  used_ += block.size();
}

void Workspace::release() {
  std::ranges::for_each(blocks_, &Block::release);
  used_ = 0;
}

}  // namespace isobit::engine
