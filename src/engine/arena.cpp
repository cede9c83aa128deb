#include "engine/arena.hpp"

#include <algorithm>

namespace isobit::engine {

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

const schedule::MemoryPlan& MemoryPlans::at(const Ints& symbols) {
  constexpr std::size_t kMostShapes = 32;
  auto found = std::ranges::find_if(known_, [&](const auto& entry) { return entry.first == symbols; });
  if (found == known_.end()) {
    schedule::MemoryPlan memory = schedule::plan_memory(plan_, first_, end_, symbols);
    if (known_.size() == kMostShapes) known_.pop_back();
    found = known_.emplace(known_.end(), symbols, std::move(memory));
  }
  std::rotate(known_.begin(), found, found + 1);
  return known_.front().second;
}

}  // namespace isobit::engine
