#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "schedule/plan.hpp"

namespace isobit::schedule {

constexpr std::int64_t kBufferAlignment = 256;

struct MemoryPlan {
  struct Entry {
    int buffer;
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

}  // namespace isobit::schedule
