#include "cpu/grid.hpp"

namespace isobit::cpu {

Grid::Grid(const Expr& expr, TileAxes axes) : whole_(expr), axes_(axes) {
  for (const Expr::Term& term : expr.terms()) {
    const Expr single(std::vector<Expr::Term>{term});
    if (single.uses_index(axes.column)) column_part_ = column_part_ + single;
  }
  rows_alike_ = !column_part_.uses_index(axes.row);
  if (!rows_alike_) return;
  row_step_ = expr.stride_of(axes.row);
  column_step_ = expr.stride_of(axes.column);
}

Grid::Plane Grid::plane(const Tile& tile, std::span<const std::int64_t> symbols) const {
  return {.first = whole_.evaluate(symbols, tile.index),
          .row_step = row_step_ ? row_step_->evaluate(symbols, tile.index) : 0,
          .column_step = column_step_ ? column_step_->evaluate(symbols, tile.index) : 0};
}

std::int64_t Grid::row_start(const Plane& plane, Tile tile, std::int64_t row,
                             std::span<const std::int64_t> symbols) const {
  if (row_step_ || row == 0) return plane.first + row * plane.row_step;
  tile.index[axes_.row] += row;
  return whole_.evaluate(symbols, tile.index);
}

void Grid::column_offsets(const Plane& plane, Tile tile, std::int64_t row, std::span<const std::int64_t> symbols,
                          std::int64_t* offsets) const {
  if (row > 0 && rows_alike_) return;
  if (row > 0) tile.index[axes_.row] += row;
  const std::int64_t first = column_part_.evaluate(symbols, tile.index);
  for (std::int64_t column = 0; column < tile.columns; ++column, ++tile.index[axes_.column]) {
    offsets[column] = column_step_ ? column * plane.column_step : column_part_.evaluate(symbols, tile.index) - first;
  }
}

}  // namespace isobit::cpu
