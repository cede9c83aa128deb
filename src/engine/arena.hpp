// Memory that a runner uses again and again, so that a steady run allocates none.
#pragma once

#include <optional>
#include <vector>

#include "schedule/backend.hpp"
#include "schedule/memory.hpp"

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

/// The memory plans of kernels [first, end) for the latest values of the symbols.
class MemoryPlans {
 public:
  MemoryPlans(const schedule::Plan& plan, int first, int end) : plan_(plan), first_(first), end_(end) {}

  /// Valid until the next call.
  const schedule::MemoryPlan& at(const Ints& symbols);

 private:
  const schedule::Plan& plan_;
  int first_, end_;
  /// The most recently used first.
  std::vector<std::pair<Ints, schedule::MemoryPlan>> known_;
};

}  // namespace isobit::engine
