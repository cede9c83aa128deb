// Evaluates positions over a tile, at a cost per straight stretch of rows or columns rather than per element.
#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "base/expr.hpp"
#include "cpu/isa.hpp"
#include "ir/graph.hpp"

namespace isobit::cpu {

/// The ids of the two indices that vary within a tile. `row` may be -1.
struct TileAxes {
  int row, column;
};

struct Tile {
  using Index = std::array<std::int64_t, ir::kHighestRank + 2>;

  /// The first element's.
  Index index{};
  std::int64_t rows = 1, columns = 1;
};

/// An expression whose constant and plain multiples of variables, which are often all of it, are quick to evaluate.
class Formula {
 public:
  Formula() = default;
  explicit Formula(const Expr& expr);

  [[nodiscard]] std::optional<std::int64_t> constant() const {
    return has_rest_ || !multiples_.empty() ? std::nullopt : std::optional(constant_);
  }

  [[nodiscard]] std::int64_t evaluate(std::span<const std::int64_t> symbols, const Tile::Index& index) const {
    std::int64_t sum = constant_ + (has_rest_ ? rest_.evaluate(symbols, index) : 0);
    for (const auto& [id, is_index, coefficient] : multiples_)
      sum += (is_index ? index[id] : symbols[id]) * coefficient;
    return sum;
  }

 private:
  struct Multiple {
    int id;
    bool is_index;
    std::int64_t coefficient;
  };

  std::int64_t constant_ = 0;
  std::vector<Multiple> multiples_;
  bool has_rest_ = false;
  Expr rest_;
};

/// An expression, as a part without the column plus a part with it.
class Grid {
 public:
  Grid(const Expr& expr, TileAxes axes);

  /// Whether it is first + row * steps.row + column * steps.column within every tile.
  [[nodiscard]] bool is_affine() const { return has_row_step_ && has_column_step_; }
  [[nodiscard]] bool is_affine_along_rows() const { return has_column_step_; }
  /// Whether the columns lie at the same distances from the start of each row.
  [[nodiscard]] bool has_rows_alike() const { return rows_alike_; }

  [[nodiscard]] bool uses_rows() const { return uses_rows_; }
  [[nodiscard]] bool uses_columns() const { return !column_part_.terms().empty(); }

  struct Plane {
    std::int64_t first;
    Steps steps;
  };
  /// Steps that do not exist are 0.
  [[nodiscard, gnu::always_inline]] Plane plane(const Tile& tile, std::span<const std::int64_t> symbols) const {
    if (has_fixed_steps_) return {first_.evaluate(symbols, tile.index), fixed_steps_};
    return {first_.evaluate(symbols, tile.index),
            {row_step_.evaluate(symbols, tile.index), column_step_.evaluate(symbols, tile.index)}};
  }
  [[nodiscard]] std::int64_t column_step(const Tile& tile, std::span<const std::int64_t> symbols) const {
    return column_step_.evaluate(symbols, tile.index);
  }
  /// Writes the value at the start of each row.
  void row_starts(const Tile& tile, std::span<const std::int64_t> symbols, std::int64_t* starts) const;
  /// Writes each column's distance from the start of one row.
  void column_offsets(const Tile& tile, std::int64_t row, std::span<const std::int64_t> symbols,
                      std::int64_t* offsets) const;

 private:
  void tabulate_columns();

  Expr whole_, column_part_;
  /// The column part at the first columns, if it is not straight and depends on nothing else.
  std::vector<std::int64_t> by_column_;
  Formula first_, row_step_, column_step_;
  bool uses_rows_, rows_alike_, has_row_step_ = false, has_column_step_ = false, has_fixed_steps_ = false;
  Steps fixed_steps_{};
  TileAxes axes_;
};

}  // namespace isobit::cpu
