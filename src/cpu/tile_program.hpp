#pragma once

#include <vector>

#include "cpu/kernel.hpp"
#include "cpu/tile_step.hpp"

namespace isobit::cpu {

/// Runs part of a kernel's scalar program on a tile, one step at a time. The steps that vary along the rows take strips
/// of them that fit the first-level cache, and the others run once.
class TileProgram {
 public:
  /// Runs `roots`, which are stores, or else is the one reduction whose terms are wanted. The values of the
  /// instructions `known` are given, as float32.
  TileProgram(const schedule::Kernel& kernel, const std::vector<int>& roots, TileAxes axes,
              const KernelOptions& options, const std::vector<int>& known = {});

  /// The most columns of a tile of stores.
  [[nodiscard]] std::int64_t widest() const { return widest_; }

  /// `given` has the accumulator first, or by instruction the earlier reductions and what is known. For a reduction,
  /// the tile is no larger than the options say, and this returns its terms, which last until the worker's next run.
  Rows run(const Tile& tile, const Invocation& invocation, Worker& worker, const Rows* given) const;

  /// Runs stores that need nothing given.
  void run_in_pieces(const Tile& tile, const Invocation& invocation, Worker& worker) const;

  /// Runs all of `block`, which may be wider than a tile, with `sums` as its accumulators.
  void run_epilogue(Tile block, Rows sums, const Invocation& invocation, Worker& worker) const;

 private:
  class Frame;

  void assign_registers();

  KernelOptions options_;
  TileAxes axes_;
  TileSteps steps_;
  /// The steps that have work, without and with rows.
  std::vector<int> once_, for_each_strip_;
  int registers_ = 0;
  std::int64_t widest_;
  /// Whether some register holds a whole strip.
  bool fills_registers_ = false;
};

}  // namespace isobit::cpu
