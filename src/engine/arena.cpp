#include "engine/arena.hpp"

#include <algorithm>
#include <map>

namespace isobit::engine {

using schedule::MemoryPlan;

void Arena::place(const Ints& symbols, std::span<void*> buffers, Stream stream) {
  if (layout_ && !block_.holds(layout_->bytes)) layout_.reset();
  if (!layout_ || (symbols != symbols_ && !schedule::fits(*layout_, plan_, symbols))) {
    start_ = nullptr;
    lay_out(symbols, stream);
  }
  symbols_ = symbols;
  if (start_ == block_.data()) return;
  start_ = block_.data();
  for (const MemoryPlan::Entry& entry : layout_->entries) {
    if (entry.offset >= 0) buffers[entry.buffer] = start_ + entry.offset;
  }
}

void Arena::place_borrowers(std::span<void*> buffers) const {
  if (!layout_ || layout_->lender < 0) return;
  char* output = static_cast<char*>(buffers[layout_->lender]);
  char* aligned = output + -reinterpret_cast<std::uintptr_t>(output) % schedule::kBufferAlignment;
  for (const MemoryPlan::Entry& entry : layout_->entries) {
    if (entry.offset < 0) buffers[entry.buffer] = aligned + (layout_->lent + entry.offset);
  }
}

void Arena::lay_out(const Ints& symbols, Stream stream) {
  const std::optional<MemoryPlan>& at_bounds = segment_.at_bounds;
  if (at_bounds && schedule::fits(*at_bounds, plan_, symbols) && try_layout(*at_bounds, stream)) return;
  const bool spares = layout_ && workspace_.most_ahead() > 0;
  if (spares && try_layout(grown(symbols), stream)) return;
  MemoryPlan exact = schedule::plan_memory(plan_, segment_.first, segment_.end, symbols);
  if (spares && workspace_.limit() > exact.bytes) {
    // The tensors share what is left of the limit, less what their alignment may take.
    const std::int64_t room = workspace_.limit() - std::ssize(exact.entries) * schedule::kBufferAlignment;
    const double factor = static_cast<double>(room) / static_cast<double>(std::max<std::int64_t>(exact.bytes, 1));
    if (factor > 1 && try_layout(scaled(symbols, std::min(factor, 1.5)), stream)) return;
  }
  workspace_.reserve(block_, exact.bytes, stream);
  layout_ = std::move(exact);
}

bool Arena::try_layout(const MemoryPlan& layout, Stream stream) {
  if (layout.bytes > workspace_.most_ahead()) return false;
  try {
    workspace_.reserve(block_, layout.bytes, stream);
  } catch (const Error&) {
    return false;
  }
  layout_ = layout;
  return true;
}

MemoryPlan Arena::grown(const Ints& symbols) const {
  std::map<int, std::int64_t> rooms;
  for (const MemoryPlan::Entry& entry : layout_->entries) rooms[entry.buffer] = entry.bytes;
  return schedule::plan_roomy_memory(plan_, segment_.first, segment_.end, [&](int id) {
    const std::int64_t needed = schedule::bytes_of(plan_.buffers[id], symbols);
    const std::int64_t room = rooms[id];
    if (needed <= room / 3 * 2) return room;
    return std::max(needed, std::min(room + room / 2, schedule::most_bytes_of(plan_.buffers[id])));
  });
}

MemoryPlan Arena::scaled(const Ints& symbols, double factor) const {
  return schedule::plan_roomy_memory(plan_, segment_.first, segment_.end, [&](int id) {
    const std::int64_t needed = schedule::bytes_of(plan_.buffers[id], symbols);
    const auto wanted = static_cast<std::int64_t>(factor * static_cast<double>(needed));
    return std::max(needed, std::min(wanted, schedule::most_bytes_of(plan_.buffers[id])));
  });
}

}  // namespace isobit::engine
