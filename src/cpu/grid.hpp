// Evaluates positions over a tile, at a cost per row and per column rather than per element where it can.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "base/expr.hpp"
#include "ir/graph.hpp"

namespace isobit::cpu {

/// The ids of the two indices that vary within a tile. `row` may be -1.
struct TileAxes {
  int row, column;
};

struct Tile {
  /// The first element's.
  std::array<std::int64_t, ir::kHighestRank + 2> index{};
  std::int64_t rows = 1, columns = 1;
};

/// An expression, as a part without the column plus a part with it.
class Grid {
 public:
  Grid(const Expr& expr, TileAxes axes);

  /// Whether it is first + row * row_step + column * column_step within every tile.
  [[nodiscard]] bool is_affine() const { return row_step_ && column_step_; }
  [[nodiscard]] bool is_affine_along_rows() const { return column_step_.has_value(); }

  struct Plane {
    std::int64_t first, row_step, column_step;
  };
  /// Steps that do not exist are 0.
  [[nodiscard]] Plane plane(const Tile& tile, std::span<const std::int64_t> symbols) const;
  /// The value at the start of a row, given the tile's plane.
  [[nodiscard]] std::int64_t row_start(const Plane& plane, Tile tile, std::int64_t row,
                                       std::span<const std::int64_t> symbols) const;
  /// Writes each column's distance from the start of the row. Call it for rows 0, 1, … in turn, with one array:
  /// if all rows are alike, it does the work once.
  void column_offsets(const Plane& plane, Tile tile, std::int64_t row, std::span<const std::int64_t> symbols,
                      std::int64_t* offsets) const;

 private:
  Expr whole_, column_part_;
  std::optional<Expr> row_step_, column_step_;
  bool rows_alike_;
  TileAxes axes_;
};

}  // namespace isobit::cpu
