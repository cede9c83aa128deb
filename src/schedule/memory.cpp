#include "schedule/memory.hpp"

#include <algorithm>
#include <limits>
#include <map>

#include "base/text.hpp"

namespace isobit::schedule {
namespace {

/// The free stretches of an arena that has no end.
class Gaps {
 public:
  /// The lowest gap that fits keeps the arena's hot part small, and so in cache.
  std::int64_t take(std::int64_t bytes) {
    const auto gap =
        std::ranges::find_if(ends_, [&](const auto& entry) { return entry.second - entry.first >= bytes; });
    if (gap == ends_.end()) fail("the inner tensors need more than 2^63 bytes. Check the shapes of the inputs.");
    const auto [start, end] = *gap;
    ends_.erase(gap);
    if (start + bytes < end) ends_[start + bytes] = end;
    return start;
  }

  void give_back(std::int64_t start, std::int64_t end) {
    if (auto after = ends_.extract(end)) end = after.mapped();
    const auto gap = ends_.emplace(start, end).first;
    if (gap == ends_.begin() || std::prev(gap)->second != start) return;
    std::prev(gap)->second = end;
    ends_.erase(gap);
  }

 private:
  std::map<std::int64_t, std::int64_t> ends_{{0, std::numeric_limits<std::int64_t>::max()}};
};

std::int64_t room_for(std::int64_t bytes) { return round_up(std::max<std::int64_t>(bytes, 1), kBufferAlignment); }

/// By the buffer's number.
using Bytes = std::function<std::int64_t(int)>;

MemoryPlan place_in_order(const Plan& plan, int first, int end, const Bytes& room) {
  MemoryPlan memory;
  Gaps gaps;
  std::multimap<int, std::pair<std::int64_t, std::int64_t>> live;  // by the last kernel that needs it
  for (int step = first; step < end; ++step) {
    for (; !live.empty() && live.begin()->first < step; live.erase(live.begin())) {
      gaps.give_back(live.begin()->second.first, live.begin()->second.second);
    }
    for (const int id : plan.kernels[step].buffers) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.kind != Buffer::Kind::temporary || buffer.first != step) continue;
      const std::int64_t bytes = room(id);
      const std::int64_t padded = room_for(bytes);
      const std::int64_t offset = gaps.take(padded);
      live.emplace(buffer.last, std::pair{offset, offset + padded});
      memory.entries.push_back({id, offset, bytes});
      memory.bytes = std::max(memory.bytes, offset + padded);
    }
  }
  return memory;
}

/// Small tensors then fill the gaps between large ones instead of splitting their room. This takes quadratic time.
MemoryPlan place_largest_first(const Plan& plan, std::vector<MemoryPlan::Entry> entries, MemoryPlan memory) {
  std::ranges::stable_sort(entries, std::greater(), &MemoryPlan::Entry::bytes);
  for (MemoryPlan::Entry entry : entries) {
    const Buffer& buffer = plan.buffers[entry.buffer];
    const std::int64_t room = room_for(entry.bytes);
    const auto move_to = [&](std::int64_t offset) { entry.offset = offset < 0 && offset + room > 0 ? 0 : offset; };
    move_to(memory.lender >= 0 && buffer.last < plan.buffers[memory.lender].first ? -memory.lent : 0);
    for (const MemoryPlan::Entry& placed : memory.entries) {
      if (entry.offset + room <= placed.offset) break;
      const Buffer& other = plan.buffers[placed.buffer];
      if (other.first <= buffer.last && buffer.first <= other.last)
        move_to(std::max(entry.offset, placed.offset + room_for(placed.bytes)));
    }
    memory.entries.insert(std::ranges::upper_bound(memory.entries, entry.offset, {}, &MemoryPlan::Entry::offset),
                          entry);
    memory.bytes = std::max(memory.bytes, entry.offset + room);
  }
  return memory;
}

/// An empty plan in which the largest output of these kernels lends its memory, if that is worth having.
MemoryPlan with_lender(const Plan& plan, int first, int end, const Bytes& available) {
  constexpr std::int64_t kLeastLent = 1 << 20;
  MemoryPlan memory;
  if (plan.turn >= 0) return memory;  // An output may hold the slices of earlier turns.
  for (const PortPlan& output : plan.outputs) {
    const Buffer& buffer = plan.buffers[output.buffer];
    if (buffer.kind != Buffer::Kind::output || buffer.first < first || buffer.first >= end) continue;
    const std::int64_t aligned = (available(output.buffer) / kBufferAlignment - 1) * kBufferAlignment;
    if (aligned < std::max(kLeastLent, memory.lent)) continue;
    memory.lender = output.buffer;
    memory.lent = aligned;
  }
  return memory;
}

MemoryPlan place(const Plan& plan, int first, int end, const Bytes& room, const Bytes& available) {
  constexpr std::size_t kMostToSort = 1000;
  MemoryPlan best = place_in_order(plan, first, end, room);
  if (best.entries.size() > kMostToSort) return best;
  const auto consider = [&, entries = best.entries](MemoryPlan empty) {
    MemoryPlan memory = place_largest_first(plan, entries, std::move(empty));
    if (memory.bytes < best.bytes) best = std::move(memory);
  };
  consider({});
  if (MemoryPlan lending = with_lender(plan, first, end, available); lending.lender >= 0) consider(std::move(lending));
  return best;
}

std::int64_t saturated_bytes(const Buffer& buffer, std::int64_t elements) {
  std::int64_t bytes = 0;
  const bool overflows = __builtin_mul_overflow(std::max<std::int64_t>(elements, 0), size_of(buffer.dtype), &bytes);
  return overflows ? std::numeric_limits<std::int64_t>::max() : bytes;
}

}  // namespace

std::int64_t bytes_of(const Buffer& buffer, std::span<const std::int64_t> symbols) {
  return static_cast<std::int64_t>(Tensor{.dtype = buffer.dtype, .shape = {buffer.elements.evaluate(symbols)}}.bytes());
}

std::int64_t most_bytes_of(const Buffer& buffer) {
  return saturated_bytes(buffer, buffer.elements.tight_bounds().high);
}

MemoryPlan plan_memory(const Plan& plan, int first, int end, std::span<const std::int64_t> symbols) {
  const Bytes exact = [&](int id) { return bytes_of(plan.buffers[id], symbols); };
  return place(plan, first, end, exact, exact);
}

MemoryPlan plan_roomy_memory(const Plan& plan, int first, int end, const Bytes& room) {
  // An output lends only what it has at every size.
  return place(plan, first, end, room,
               [&](int id) { return saturated_bytes(plan.buffers[id], plan.buffers[id].elements.bounds().low); });
}

std::optional<MemoryPlan> plan_memory_at_bounds(const Plan& plan, int first, int end, std::int64_t most_bytes) {
  bool is_vast = false;
  MemoryPlan memory = plan_roomy_memory(plan, first, end, [&](int id) {
    const std::int64_t bytes = is_vast ? 0 : most_bytes_of(plan.buffers[id]);
    is_vast = is_vast || bytes > most_bytes;
    return is_vast ? 0 : bytes;
  });
  if (is_vast || memory.bytes > most_bytes) return std::nullopt;
  return memory;
}

bool fits(const MemoryPlan& memory, const Plan& plan, std::span<const std::int64_t> symbols) {
  const auto bytes = [&](int id) {
    return saturated_bytes(plan.buffers[id], plan.buffers[id].elements.evaluate(symbols));
  };
  return (memory.lender < 0 || bytes(memory.lender) >= memory.lent + kBufferAlignment) &&
         std::ranges::all_of(memory.entries,
                             [&](const MemoryPlan::Entry& entry) { return bytes(entry.buffer) <= entry.bytes; });
}

}  // namespace isobit::schedule
