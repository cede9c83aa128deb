#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "schedule/plan.hpp"

namespace isobit::schedule {

constexpr std::int64_t kBufferAlignment = 256;

struct MemoryPlan {
  struct Entry {
    int buffer;
    /// `bytes` is the most that the buffer may take.
    std::int64_t offset, bytes;
  };
  std::vector<Entry> entries;
  std::int64_t bytes = 0;
  /// A large output lends its memory to tensors that are dead before it is written. They have the offsets from `-lent`
  /// to 0, where `-lent` is its first aligned address.
  int lender = -1;
  std::int64_t lent = 0;
};

std::int64_t bytes_of(const Buffer& buffer, std::span<const std::int64_t> symbols);

/// Places, in one arena, the temporaries that kernels [first, end) touch first. Two share memory only if no kernel
/// lies within both their lifetimes.
MemoryPlan plan_memory(const Plan& plan, int first, int end, std::span<const std::int64_t> symbols);
/// The same for sizes that vary: each gets the bytes that `room` gives for its number.
MemoryPlan plan_roomy_memory(const Plan& plan, int first, int end, const std::function<std::int64_t(int)>& room);
/// With room for all sizes within the symbols' bounds; nothing if that takes more than `most_bytes`.
std::optional<MemoryPlan> plan_memory_at_bounds(const Plan& plan, int first, int end, std::int64_t most_bytes);

/// The most bytes that the symbols' bounds allow, at whichever sizes that is; at most the largest int64.
std::int64_t most_bytes_of(const Buffer& buffer);
/// Whether every buffer has room at these sizes. It allocates nothing.
bool fits(const MemoryPlan& memory, const Plan& plan, std::span<const std::int64_t> symbols);

}  // namespace isobit::schedule
