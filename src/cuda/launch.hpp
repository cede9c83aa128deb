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
  /// `function` is the variant's, loaded on `target`. The variant must outlive this object.
  Launch(const Variant& variant, Handle function, const Target& target, std::span<void* const> slots,
         std::span<const std::int64_t> symbols);

  /// Gives it other buffers and sizes, without allocating. If that throws, it must be repeated before any other use.
  void assign(std::span<void* const> slots, std::span<const std::int64_t> symbols);

  /// Whether blocks ask for room that keeps them apart, as they do at first. It takes effect at the next assign().
  void set_spreading(bool spreads) { spreads_ = spreads; }

  /// A kernel with nothing to compute is not launched.
  [[nodiscard]] bool is_empty() const { return blocks_ == 0; }
  void enqueue(Handle stream);

 private:
  friend class LaunchGraph;

  /// Valid while this object stays where it is.
  KernelNode node();

  std::array<TensorMap, 3> maps_{};
  std::array<void*, 4> arguments_{};
  /// The buffers, then the sizes.
  std::vector<std::int64_t> problem_;
  const Variant* variant_;
  Target target_;
  Handle function_;
  unsigned blocks_ = 0, shared_bytes_ = 0;
  bool spreads_ = true;
  /// Whether it differs from its node in a graph.
  bool has_changed_ = false;
};

/// Launches that run one after the other, each starting its set-up while the one before still runs.
class LaunchGraph {
 public:
  /// Empty launches get no node. A node that is switched off might not hold back the early start of the next.
  LaunchGraph(const Device& device, std::span<Launch> launches);

  /// Passes on what has changed in the launches that it was made from. Runs that are already queued stay as they are.
  /// False, with nothing done, unless the same ones are empty as were then.
  [[nodiscard]] bool update(std::span<Launch> launches) const;
  void enqueue(Handle stream) const;
  [[nodiscard]] std::int64_t node_count() const;

 private:
  Owned graph_, executable_;
  /// By launch; null for an empty one.
  std::vector<Handle> nodes_;
};

}  // namespace isobit::cuda
