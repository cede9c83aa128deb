#include "cpu/access.hpp"

#include <algorithm>

namespace isobit::cpu {
namespace {

/// Narrows a run to the columns where first + column * step is not negative.
void clip(Run& run, std::int64_t first, std::int64_t step) {
  if (first < 0) {
    run.begin = step > 0 ? std::max(run.begin, ceil_div(-first, step)) : run.end;
  } else if (step < 0) {
    run.end = std::min(run.end, first / -step + 1);
  }
}

}  // namespace

Access::Access(const schedule::Instruction& instruction, TileAxes axes) {
  grids_.emplace_back(instruction.offset, axes);
  for (const Expr& guard : instruction.guards) grids_.emplace_back(guard, axes);
  affine_ = std::ranges::all_of(grids_, &Grid::is_affine);
  affine_along_rows_ = std::ranges::all_of(grids_, &Grid::is_affine_along_rows);
}

std::optional<Grid::Plane> Access::whole_plane(const Tile& tile, std::span<const std::int64_t> symbols) const {
  if (!affine_) return std::nullopt;
  for (const Grid& guard : std::span(grids_).subspan(1)) {
    const Grid::Plane plane = guard.plane(tile, symbols);
    const std::int64_t least = plane.first + std::min<std::int64_t>(plane.row_step, 0) * (tile.rows - 1) +
                               std::min<std::int64_t>(plane.column_step, 0) * (tile.columns - 1);
    if (least < 0) return std::nullopt;
  }
  return grids_[0].plane(tile, symbols);
}

void Access::visit_runs(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch, const Rows* extra,
                        bool extra_per_column, const std::function<void(const Run&)>& visit) const {
  const auto count = std::ssize(grids_);
  auto* memory = scratch.get<std::int64_t>(count * (tile.columns + 4));
  auto* planes = reinterpret_cast<Grid::Plane*>(memory);
  std::int64_t* starts = memory + 3 * count;
  const auto columns_of = [&](std::int64_t grid) { return starts + count + grid * tile.columns; };
  for (std::int64_t i = 0; i < count; ++i) planes[i] = grids_[i].plane(tile, symbols);

  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (std::int64_t i = 0; i < count; ++i) starts[i] = grids_[i].row_start(planes[i], tile, row, symbols);
    const std::int64_t* added =
        extra == nullptr ? nullptr : static_cast<const std::int64_t*>(extra->data) + row * extra->stride;
    if (added != nullptr && !extra_per_column) starts[0] += *added;

    if (affine_along_rows_ && !extra_per_column) {
      Run run{.row = row, .begin = 0, .end = tile.columns, .offset = 0, .step = planes[0].column_step};
      for (std::int64_t i = 1; i < count; ++i) clip(run, starts[i], planes[i].column_step);
      run.offset = starts[0] + run.begin * run.step;
      if (run.begin < run.end) visit(run);
      continue;
    }

    for (std::int64_t i = 0; i < count; ++i) grids_[i].column_offsets(planes[i], tile, row, symbols, columns_of(i));
    const auto holds = [&](std::int64_t column) {
      for (std::int64_t i = 1; i < count; ++i) {
        if (starts[i] + columns_of(i)[column] < 0) return false;
      }
      return true;
    };
    const auto offset = [&](std::int64_t column) {
      return starts[0] + columns_of(0)[column] + (added != nullptr && extra_per_column ? added[column] : 0);
    };
    for (std::int64_t column = 0; column < tile.columns; ++column) {
      if (!holds(column)) continue;
      Run run{.row = row, .begin = column, .end = column + 1, .offset = offset(column), .step = 0};
      for (; run.end < tile.columns && holds(run.end); ++run.end) {
        if (run.end == column + 1) run.step = offset(run.end) - run.offset;
        if (offset(run.end) != run.offset + (run.end - column) * run.step) break;
      }
      visit(run);
      column = run.end - 1;
    }
  }
}

}  // namespace isobit::cpu
