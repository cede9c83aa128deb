#pragma once

#include <functional>
#include <optional>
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

  [[nodiscard]] const Grid& offset() const { return grids_[0]; }

  /// Where the guards hold in a tile. `some` includes all that is not quick to tell.
  enum class Coverage : std::uint8_t { none, some, all };
  [[nodiscard]] Coverage coverage(const Tile& tile, std::span<const std::int64_t> symbols) const;

  [[nodiscard]] bool is_affine_along_rows() const { return affine_along_rows_; }
  /// Whether the rows are alike, and each guard rules out whole rows or whole columns.
  [[nodiscard]] bool has_places() const { return has_places_; }
  [[nodiscard]] bool has_guards() const { return grids_.size() > 1; }
  /// The two tables of Places. Elements for which a guard fails lie nowhere.
  void row_places(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch,
                  std::int64_t* starts) const;
  void column_places(const Tile& tile, std::span<const std::int64_t> symbols, Scratch& scratch,
                     std::int64_t* offsets) const;
  /// Instead of the second, if it is affine along rows: the step, and the columns that no guard rules out.
  [[nodiscard]] Run columns(const Tile& tile, std::span<const std::int64_t> symbols) const;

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
  bool affine_along_rows_, has_places_;
};

/// The guards of a program that change along just one axis of a tile. Cutting the tile where they do leaves pieces
/// that each load reads either whole or not at all.
class Borders {
 public:
  void add(const Expr& guard, TileAxes axes);
  [[nodiscard]] bool empty() const { return between_rows_.empty() && between_columns_.empty(); }

  /// The size of the piece at the tile's first element.
  [[nodiscard]] std::int64_t rows_of_piece(const Tile& tile, std::span<const std::int64_t> symbols) const;
  [[nodiscard]] std::int64_t columns_of_piece(const Tile& tile, std::span<const std::int64_t> symbols) const;

 private:
  struct Border {
    Expr guard;
    Formula value;
    std::int64_t step;
  };
  static std::int64_t distance(const std::vector<Border>& borders, const Tile& tile,
                               std::span<const std::int64_t> symbols, std::int64_t most);

  std::vector<Border> between_rows_, between_columns_;
};

}  // namespace isobit::cpu
