#include "schedule/memory.hpp"

#include <algorithm>
#include <map>

namespace isobit::schedule {

std::int64_t bytes_of(const Buffer& buffer, std::span<const std::int64_t> symbols) {
  return static_cast<std::int64_t>(Tensor{.dtype = buffer.dtype, .shape = {buffer.elements.evaluate(symbols)}}.bytes());
}

MemoryPlan plan_memory(const Plan& plan, int first, int end, std::span<const std::int64_t> symbols) {
  struct Occupant {
    std::int64_t end;
    int last;
  };
  MemoryPlan memory;
  std::map<std::int64_t, Occupant> live;  // by offset
  for (int step = first; step < end; ++step) {
    std::erase_if(live, [step](const auto& entry) { return entry.second.last < step; });
    for (const int id : plan.kernels[step].buffers) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.kind != Buffer::Kind::temporary || buffer.first != step) continue;
      const std::int64_t bytes = bytes_of(buffer, symbols);
      const std::int64_t padded = round_up(std::max<std::int64_t>(bytes, 1), kBufferAlignment);
      // The lowest gap that fits keeps the arena's hot part small, and so in cache.
      std::int64_t offset = 0;
      for (auto next = live.begin(); next != live.end() && next->first - offset < padded; ++next)
        offset = next->second.end;
      live[offset] = {offset + padded, buffer.last};
      memory.entries.push_back({id, offset, bytes});
      memory.bytes = std::max(memory.bytes, offset + padded);
    }
  }
  return memory;
}

}  // namespace isobit::schedule
