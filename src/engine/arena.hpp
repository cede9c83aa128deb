#pragma once

#include <optional>
#include <span>

#include "engine/compiled_plan.hpp"
#include "engine/workspace.hpp"

namespace isobit::engine {

/// Where a segment's temporaries lie. They are laid out once, at the bounds of the sizes, where that is affordable.
/// Otherwise the first layout is exact, and it is kept until a tensor outgrows its room; the next has room to spare.
class Arena {
 public:
  /// Other arenas may use `block` between this one's runs.
  Arena(const schedule::Plan& plan, const Segment& segment, Workspace& workspace, Block& block)
      : plan_(plan), segment_(segment), workspace_(workspace), block_(block) {}

  /// Makes room for these sizes, and sets the addresses in `buffers`, which must be the same vector each time.
  /// Throws Workspace::Exceeded.
  void place(const Ints& symbols, std::span<void*> buffers, Stream stream);
  /// After place(), and once `buffers` has the outputs: sets the addresses of the temporaries that lie in one.
  void place_borrowers(std::span<void*> buffers) const;

  [[nodiscard]] const std::shared_ptr<void>& owner() const { return block_.owner(); }

 private:
  void lay_out(const Ints& symbols, Stream stream);
  /// Takes a layout that is larger than needed, unless the limit or the memory forbids it.
  [[nodiscard]] bool try_layout(const schedule::MemoryPlan& layout, Stream stream);
  /// Half as much room again for each temporary that is near the end of its own.
  [[nodiscard]] schedule::MemoryPlan grown(const Ints& symbols) const;
  [[nodiscard]] schedule::MemoryPlan scaled(const Ints& symbols, double factor) const;

  const schedule::Plan& plan_;
  const Segment& segment_;
  Workspace& workspace_;
  Block& block_;
  std::optional<schedule::MemoryPlan> layout_;
  /// The latest sizes, which fit the layout.
  Ints symbols_;
  /// Where the addresses were set for; null if they were not.
  char* start_ = nullptr;
};

}  // namespace isobit::engine
