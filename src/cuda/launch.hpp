// A kernel with its arguments, and a graph of such launches. All of it needs the device's Scope.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/variant.hpp"

namespace isobit::cuda {

/// The most shared memory that a launch of `variant` asks for.
int most_shared_bytes(const Variant& variant, const Target& target);

class Launch {
 public:
  /// `function` is the variant's, loaded on `target`.
  Launch(const Variant& variant, Handle function, const Target& target, std::span<void* const> slots,
         std::span<const std::int64_t> symbols);

  /// Gives it other buffers. The variant and the symbols are those that it was created with.
  void move_to(const Variant& variant, std::span<void* const> slots, std::span<const std::int64_t> symbols);

  /// A kernel with nothing to compute is not launched.
  [[nodiscard]] bool is_empty() const { return blocks_ == 0; }
  void enqueue(Handle stream);
  /// Valid while this object stays where it is.
  KernelNode node();
  [[nodiscard]] bool overlaps() const { return overlaps_; }

 private:
  std::array<TensorMap, 2> maps_{};
  std::array<void*, 3> arguments_{};
  /// The buffers, then the sizes.
  std::vector<std::int64_t> problem_;
  Handle function_;
  unsigned blocks_ = 0, threads_, shared_bytes_ = 0;
  bool overlaps_;
};

/// Launches that run one after the other, each starting its set-up while the one before still runs.
class LaunchGraph {
 public:
  LaunchGraph(const Device& device, std::span<Launch> launches);

  void enqueue(Handle stream) const;
  /// Gives one launch other arguments. Runs that are already queued keep the old ones.
  void replace(std::size_t position, Launch& launch) const;

 private:
  Owned graph_, executable_;
  std::vector<Handle> nodes_;
};

}  // namespace isobit::cuda
