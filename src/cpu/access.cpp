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

void rule_out(std::int64_t* places, std::int64_t first, const std::int64_t* guards, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) places[i] = first + guards[i] < 0 ? Places::kNowhere : places[i];
}

}  // namespace

Access::Access(const schedule::Instruction& instruction, TileAxes axes) {
  grids_.emplace_back(instruction.offset, axes);
  for (const Expr& guard : instruction.guards) grids_.emplace_back(guard, axes);
  affine_along_rows_ = std::ranges::all_of(grids_, &Grid::is_affine_along_rows);
  has_places_ = offset().has_rows_alike() && std::none_of(grids_.begin() + 1, grids_.end(), [](const Grid& guard) {
                  return guard.uses_rows() && guard.uses_columns();
                });
}

void Access::row_places(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch,
                        std::int64_t* starts) const {
  offset().row_starts(tile, symbols, starts);
  for (const Grid& guard : std::span(grids_).subspan(1)) {
    if (guard.uses_columns()) continue;
    if (guard.is_affine()) {
      const auto [first, steps] = guard.plane(tile, symbols);
      Run rows{.row = 0, .begin = 0, .end = tile.rows, .offset = 0, .step = 0};
      clip(rows, first, steps.row);
      std::fill_n(starts, std::min(rows.begin, tile.rows), Places::kNowhere);
      std::fill(starts + rows.end, starts + tile.rows, Places::kNowhere);
      continue;
    }
    auto* values = scratch.get<std::int64_t>(tile.rows);
    guard.row_starts(tile, symbols, values);
    rule_out(starts, 0, values, tile.rows);
  }
}

void Access::column_places(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch,
                           std::int64_t* offsets) const {
  offset().column_offsets(tile, 0, symbols, offsets);
  for (const Grid& guard : std::span(grids_).subspan(1)) {
    if (!guard.uses_columns()) continue;
    auto* values = scratch.get<std::int64_t>(tile.columns);
    guard.column_offsets(tile, 0, symbols, values);
    rule_out(offsets, guard.plane(tile, symbols).first, values, tile.columns);
  }
}

Run Access::columns(const Tile& tile, std::span<const std::int64_t> symbols) const {
  Run run{.row = 0, .begin = 0, .end = tile.columns, .offset = 0, .step = offset().column_step(tile, symbols)};
  for (const Grid& guard : std::span(grids_).subspan(1)) {
    if (!guard.uses_columns()) continue;
    const auto [first, steps] = guard.plane(tile, symbols);
    clip(run, first, steps.column);
  }
  run.begin = std::min(run.begin, run.end);
  return run;
}

Access::Coverage Access::coverage(const Tile& tile, std::span<const std::int64_t> symbols) const {
  Coverage coverage = Coverage::all;
  for (const Grid& guard : std::span(grids_).subspan(1)) {
    if (!guard.is_affine()) {
      coverage = Coverage::some;
      continue;
    }
    const auto [first, steps] = guard.plane(tile, symbols);
    const std::int64_t down = steps.row * (tile.rows - 1);
    const std::int64_t across = steps.column * (tile.columns - 1);
    if (first + std::max<std::int64_t>(down, 0) + std::max<std::int64_t>(across, 0) < 0) return Coverage::none;
    if (first + std::min<std::int64_t>(down, 0) + std::min<std::int64_t>(across, 0) < 0) coverage = Coverage::some;
  }
  return coverage;
}

void Access::visit_runs(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch, const Rows* extra,
                        bool extra_per_column, const std::function<void(const Run&)>& visit) const {
  const auto count = std::ssize(grids_);
  auto* steps = scratch.get<std::int64_t>(count * (2 + tile.rows + tile.columns));
  std::int64_t* starts = steps + count;
  const auto rows_of = [&](std::int64_t grid) { return starts + count + grid * (tile.rows + tile.columns); };
  const auto columns_of = [&](std::int64_t grid) { return rows_of(grid) + tile.rows; };
  for (std::int64_t i = 0; i < count; ++i) {
    steps[i] = grids_[i].column_step(tile, symbols);
    grids_[i].row_starts(tile, symbols, rows_of(i));
  }

  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (std::int64_t i = 0; i < count; ++i) starts[i] = rows_of(i)[row];
    const std::int64_t* added =
        extra == nullptr ? nullptr : static_cast<const std::int64_t*>(extra->data) + row * extra->stride;
    if (added != nullptr && !extra_per_column) starts[0] += *added;

    if (affine_along_rows_ && !extra_per_column) {
      Run run{.row = row, .begin = 0, .end = tile.columns, .offset = 0, .step = steps[0]};
      for (std::int64_t i = 1; i < count; ++i) clip(run, starts[i], steps[i]);
      run.offset = starts[0] + run.begin * run.step;
      if (run.begin < run.end) visit(run);
      continue;
    }

    for (std::int64_t i = 0; i < count; ++i) {
      if (row == 0 || !grids_[i].has_rows_alike()) grids_[i].column_offsets(tile, row, symbols, columns_of(i));
    }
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

void Borders::add(const Expr& guard, TileAxes axes) {
  const bool by_row = guard.uses_index(axes.row);
  if (by_row == guard.uses_index(axes.column)) return;
  const std::optional<std::int64_t> step = guard.stride_of(by_row ? axes.row : axes.column).value_or(0).constant();
  std::vector<Border>& borders = by_row ? between_rows_ : between_columns_;
  if (step.value_or(0) != 0 && std::ranges::count(borders, guard, &Border::guard) == 0)
    borders.push_back({guard, Formula(guard), *step});
}

std::int64_t Borders::distance(const std::vector<Border>& borders, const Tile& tile,
                               std::span<const std::int64_t> symbols, std::int64_t most) {
  for (const Border& border : borders) {
    const std::int64_t first = border.value.evaluate(symbols, tile.index);
    if ((first < 0) == (first + (most - 1) * border.step < 0)) continue;
    most = first < 0 ? ceil_div(-first, border.step) : first / -border.step + 1;
  }
  return most;
}

std::int64_t Borders::rows_of_piece(const Tile& tile, std::span<const std::int64_t> symbols) const {
  return distance(between_rows_, tile, symbols, tile.rows);
}
std::int64_t Borders::columns_of_piece(const Tile& tile, std::span<const std::int64_t> symbols) const {
  return distance(between_columns_, tile, symbols, tile.columns);
}

}  // namespace isobit::cpu
