#pragma once

#include <functional>
#include <vector>

#include "cpu/grid.hpp"
#include "cpu/kernel.hpp"

namespace isobit::cpu {

/// Columns [begin, end) of a row lie at offset, offset + step, …
struct Run {
  std::int64_t row, begin, end, offset, step;
};

/// An instruction's offset and guards, taken apart into runs.
class Access {
 public:
  Access(const schedule::Instruction& instruction, TileAxes axes);

  /// The offsets, if they form a plane and the guards hold in the whole tile.
  [[nodiscard]] std::optional<Grid::Plane> whole_plane(const Tile& tile, std::span<const std::int64_t> symbols) const;

  /// Visits the elements for which the guards hold. `extra`, if not null, adds an offset to each row, or with
  /// `extra_per_column` to each element.
  template <class Visit>
  void for_each_run(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch, const Rows* extra,
                    bool extra_per_column, const Visit& visit) const {
    visit_runs(tile, symbols, scratch, extra, extra_per_column, std::cref(visit));
  }

 private:
  void visit_runs(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch, const Rows* extra,
                  bool extra_per_column, const std::function<void(const Run&)>& visit) const;

  /// The offset, then the guards.
  std::vector<Grid> grids_;
  bool affine_ = true, affine_along_rows_ = true;
};

}  // namespace isobit::cpu
