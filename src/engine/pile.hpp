#pragma once

#include <array>

#include "engine/workspace.hpp"

namespace isobit::engine {

/// Slices of one shape, one behind the other, for a loop whose number of turns is not known ahead. It grows by a
/// factor, so its time is linear in that number.
class Pile {
 public:
  Pile(Workspace& workspace, const schedule::Backend& backend)
      : workspace_(&workspace), backend_(&backend), blocks_{&workspace.add_block(), &workspace.add_block()} {}

  void clear() { count_ = 0; }
  /// False, with nothing done, if the earlier slices have another shape. Throws Workspace::Exceeded.
  [[nodiscard]] bool append(const Tensor& slice, Stream stream);
  /// Makes `tensor` show the slices along a new first axis. If there are none, it gets the fixed sizes of `shape`, and
  /// 0 for the others.
  void show_in(Tensor& tensor, const Shape& shape, Stream stream);

  [[nodiscard]] const std::shared_ptr<void>& owner() const { return blocks_[0]->owner(); }

 private:
  Workspace* workspace_;
  const schedule::Backend* backend_;
  /// The first holds the slices, which move to the other when they outgrow it.
  std::array<Block*, 2> blocks_;
  Ints slice_shape_;
  std::int64_t count_ = 0;
};

}  // namespace isobit::engine
