// What the variants of products and of attention share.
#pragma once

#include <string>

#include "cuda/source.hpp"

namespace isobit::cuda {

/// A block's tile of the result, the depth that is fetched at once, and the part that a thread, warp or warpgroup owns.
struct TileShape {
  int rows, columns, depth, own_rows, own_columns;

  [[nodiscard]] int owners() const { return rows / own_rows * (columns / own_columns); }
  [[nodiscard]] std::string name() const;
};

/// Adds batch(), rows(), columns(), and the epilogue as Fetched, fetch() and finish(), for vectors of `lanes`.
/// kFetchAhead is how many vectors in each of `lines` rows fit into `spare_registers`.
void add_epilogue(Source& source, int lanes, int lines, int spare_registers);

/// Adds the tile's constants, the operands and the geometry of the taps.
void add_contraction(Source& source, const TileShape& tile, int stages);

/// The bytes of one element of a product's operands.
inline int operand_bytes(const Task& task) {
  return static_cast<int>(size_of(task.kernel.as<schedule::Contraction>().dtype));
}

/// The number of tiles, where `stacked` of them are taken together.
Expr tile_count(const schedule::Kernel& kernel, const TileShape& tile, int stacked = 1);

/// A band's weights stay in the second-level cache while all rows pass. But each band reads the rows again, so none is
/// narrower than the square that one wave of tiles covers. 0 if one band will do.
std::int64_t tiles_across_band(const Task& task, const TileShape& tile);

/// What the epilogue takes of a multiprocessor's time, per element.
double epilogue_cycles(const Task& task);

}  // namespace isobit::cuda
