#include "cpu/grid.hpp"

#include <algorithm>
#include <limits>

namespace isobit::cpu {
namespace {

/// As one index advances, the next `length` values are first, first + step, …
struct Line {
  std::int64_t first, step, length;
};

constexpr std::int64_t kEndless = std::numeric_limits<std::int64_t>::max();

class Tracer {
 public:
  Tracer(std::span<const std::int64_t> symbols, const Tile::Index& index, int moving)
      : symbols_(symbols), index_(index), moving_(moving) {}

  /// Writes the values at the next `count` values of the moving index.
  void write(const Expr& expr, std::int64_t count, std::int64_t* values) && {
    while (count > 0) {
      const Line line = trace(expr);
      const std::int64_t length = std::min(line.length, count);
      for (std::int64_t i = 0; i < length; ++i) *values++ = line.first + i * line.step;
      count -= length;
      if (count > 0) index_[moving_] += length;
    }
  }

 private:
  [[nodiscard]] Line trace(const Expr& expr) const {
    Line sum{0, 0, kEndless};
    for (const Expr::Term& term : expr.terms()) {
      Line product{term.coefficient, 0, kEndless};
      for (const AtomPtr& atom : term.factors) {
        const Line factor = trace(*atom);
        product = {product.first * factor.first, product.step * factor.first + product.first * factor.step,
                   product.step != 0 && factor.step != 0 ? 1 : std::min(product.length, factor.length)};
      }
      sum = {sum.first + product.first, sum.step + product.step, std::min(sum.length, product.length)};
    }
    return sum;
  }

  [[nodiscard]] Line trace(const Atom& atom) const {
    if (atom.kind == Atom::Kind::symbol) return {symbols_[atom.id], 0, kEndless};
    if (atom.kind == Atom::Kind::index) return {index_[atom.id], atom.id == moving_ ? 1 : 0, kEndless};
    const Line a = trace(atom.a);
    const Line b = trace(atom.b);
    const std::int64_t length = b.step != 0 ? 1 : std::min(a.length, b.length);
    if (atom.kind == Atom::Kind::floordiv) return b.first > 0 ? quotient(a, b.first, length) : Line{0, 0, length};
    const std::int64_t first = atom.kind == Atom::Kind::min   ? std::min(a.first, b.first)
                               : atom.kind == Atom::Kind::max ? std::max(a.first, b.first)
                               : a.first == 1                 ? b.first
                                                              : a.first;
    return {first, 0, a.step != 0 ? 1 : length};
  }

  /// It is straight until the remainder carries.
  static Line quotient(const Line& dividend, std::int64_t divisor, std::int64_t length) {
    const auto floor_of = [&](std::int64_t x) { return x / divisor - (x % divisor < 0 ? 1 : 0); };
    Line line{floor_of(dividend.first), floor_of(dividend.step), length};
    const std::int64_t room = divisor - 1 - (dividend.first - line.first * divisor);
    const std::int64_t growth = dividend.step - line.step * divisor;
    if (growth != 0) line.length = std::min(length, room / growth + 1);
    return line;
  }

  std::span<const std::int64_t> symbols_;
  Tile::Index index_;
  int moving_;
};

}  // namespace

Formula::Formula(const Expr& expr) {
  std::vector<Expr::Term> rest;
  for (const Expr::Term& term : expr.terms()) {
    if (term.factors.empty()) {
      constant_ = term.coefficient;
    } else if (term.factors.size() == 1 && term.factors[0]->kind <= Atom::Kind::index) {
      multiples_.push_back({term.factors[0]->id, term.factors[0]->kind == Atom::Kind::index, term.coefficient});
    } else {
      rest.push_back(term);
    }
  }
  has_rest_ = !rest.empty();
  if (has_rest_) rest_ = Expr(std::move(rest));
}

Grid::Grid(const Expr& expr, TileAxes axes)
    : whole_(expr), first_(expr), uses_rows_(expr.uses_index(axes.row)), axes_(axes) {
  for (const Expr::Term& term : expr.terms()) {
    const Expr single(std::vector<Expr::Term>{term});
    if (single.uses_index(axes.column)) column_part_ = column_part_ + single;
  }
  rows_alike_ = !column_part_.uses_index(axes.row);
  if (!rows_alike_) return;
  const std::optional<Expr> row_step = expr.stride_of(axes.row);
  const std::optional<Expr> column_step = expr.stride_of(axes.column);
  has_row_step_ = row_step.has_value();
  has_column_step_ = column_step.has_value();
  row_step_ = Formula(row_step.value_or(0));
  column_step_ = Formula(column_step.value_or(0));
  has_fixed_steps_ = row_step_.constant() && column_step_.constant();
  fixed_steps_ = {row_step_.constant().value_or(0), column_step_.constant().value_or(0)};
  if (!has_column_step_) tabulate_columns();
}

void Grid::tabulate_columns() {
  constexpr std::int64_t kMostColumns = 2048;
  std::int64_t count = kMostColumns;
  column_part_.for_each_variable([&](const Atom& variable) {
    const bool is_column = variable.kind == Atom::Kind::index && variable.id == axes_.column;
    count = is_column ? std::clamp<std::int64_t>(variable.bounds.high + 1, 0, count) : 0;
  });
  by_column_.resize(count);
  Tracer({}, {}, axes_.column).write(column_part_, count, by_column_.data());
}

void Grid::row_starts(const Tile& tile, std::span<const std::int64_t> symbols, std::int64_t* starts) const {
  if (!has_row_step_) return Tracer(symbols, tile.index, axes_.row).write(whole_, tile.rows, starts);
  const Plane found = plane(tile, symbols);
  std::int64_t start = found.first;
  for (std::int64_t* end = starts + tile.rows; starts != end; start += found.steps.row) *starts++ = start;
}

void Grid::column_offsets(const Tile& tile, std::int64_t row, std::span<const std::int64_t> symbols,
                          std::int64_t* offsets) const {
  const std::int64_t columns = tile.columns;
  if (has_column_step_) {
    const std::int64_t step = column_step(tile, symbols);
    for (std::int64_t column = 0; column < columns; ++column) offsets[column] = column * step;
    return;
  }
  Tile::Index index = tile.index;
  if (row > 0) index[axes_.row] += row;
  if (index[axes_.column] + tile.columns <= std::ssize(by_column_)) {
    std::copy_n(by_column_.begin() + index[axes_.column], tile.columns, offsets);
  } else {
    Tracer(symbols, index, axes_.column).write(column_part_, tile.columns, offsets);
  }
  const std::int64_t first = offsets[0];
  for (std::int64_t column = 0; column < columns; ++column) offsets[column] -= first;
}

}  // namespace isobit::cpu
