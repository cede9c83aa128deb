// Random formulas are built twice, as expressions and as plain integers at sampled points, and must agree.
#include "base/expr.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>
#include <random>

#include "base/text.hpp"

namespace isobit {
namespace {

constexpr int kPoints = 24;
constexpr int kSymbols = 3;
constexpr int kIndices = 3;
constexpr int kSeeds = 1500;

using Values = std::array<std::int64_t, kPoints>;

struct Formula {
  Expr expr;
  Values values;
  std::string text;
};

std::int64_t rounded_down(std::int64_t a, std::int64_t b) { return (a - (a % b + b) % b) / b; }

class Formulas {
 public:
  explicit Formulas(int seed) : random_(seed) {
    for (int id = 0; id < kSymbols; ++id) {
      const std::int64_t low = between(0, 2);
      const std::int64_t high = between(0, 2) == 0 ? kLargestSize : low + between(1, 12);
      Formula symbol{Expr::symbol(id, {low, high}), {}, format("s{}<{},{}>", id, low, high)};
      for (std::int64_t& value : symbol.values) value = often_an_end(low, std::min<std::int64_t>(high, 40));
      variables_.push_back(symbol);
    }
    for (int id = 0; id < kIndices; ++id) {
      const Formula extent = positive_size();
      Formula index{Expr::index(id, extent.expr), {}, format("i{}<{}>", id, extent.text)};
      for (int point = 0; point < kPoints; ++point) index.values[point] = often_an_end(0, extent.values[point] - 1);
      variables_.push_back(index);
      extents_.push_back(extent);
    }
  }

  [[nodiscard]] const Formula& variable(int position) const { return variables_[position]; }

  [[nodiscard]] Values evaluate(const Expr& expr) const {
    Values values{};
    for (int point = 0; point < kPoints; ++point) {
      std::vector<std::int64_t> at;
      at.reserve(variables_.size());
      for (const Formula& variable : variables_) at.push_back(variable.values[point]);
      values[point] = expr.evaluate(std::span(at).first(kSymbols), std::span(at).subspan(kSymbols));
    }
    return values;
  }

  Formula any(int depth) {
    if (depth == 0)
      return between(0, 3) == 0 ? number(between(-9, 9)) : variables_[between(0, kSymbols + kIndices - 1)];
    const Formula a = between(0, 5) == 0 ? flat_index() : any(depth - 1);
    const std::int64_t choice = between(0, 8);
    const Formula b = choice < 4 ? any(static_cast<int>(between(0, depth - 1))) : choice == 4 ? any(0) : divisor();
    switch (choice) {
      case 0: return sum(a, b);
      case 1: return combine("sub", a, b, a.expr - b.expr, std::minus<>());
      case 2: return combine("min", a, b, min(a.expr, b.expr), std::ranges::min);
      case 3: return combine("max", a, b, max(a.expr, b.expr), std::ranges::max);
      case 4: return times(a, b);
      case 5: return combine("mod", a, b, mod(a.expr, b.expr), [](auto x, auto y) { return (x % y + y) % y; });
      case 6:
        return combine("ceildiv", a, b, ceildiv(a.expr, b.expr), [](auto x, auto y) { return -rounded_down(-x, y); });
      default: return combine("floordiv", a, b, floordiv(a.expr, b.expr), rounded_down);
    }
  }

 private:
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }
  std::int64_t often_an_end(std::int64_t low, std::int64_t high) {
    const std::int64_t choice = between(0, 3);
    return choice == 0 ? low : choice == 1 ? high : between(low, high);
  }

  static Formula number(std::int64_t value) {
    Formula formula{value, {}, std::to_string(value)};
    formula.values.fill(value);
    return formula;
  }
  template <class Plain>
  static Formula combine(std::string_view name, const Formula& a, const Formula& b, Expr expr, Plain plain) {
    Formula formula{std::move(expr), {}, format("{}({}, {})", name, a.text, b.text)};
    for (int point = 0; point < kPoints; ++point) formula.values[point] = plain(a.values[point], b.values[point]);
    return formula;
  }
  static Formula sum(const Formula& a, const Formula& b) {
    return combine("add", a, b, a.expr + b.expr, std::plus<>());
  }
  static Formula times(const Formula& a, const Formula& b) {
    return combine("mul", a, b, a.expr * b.expr, std::multiplies<>());
  }

  Formula positive_size() {
    const Formula& symbol = variables_[between(0, kSymbols - 1)];
    Formula factor = number(between(1, 8));
    if (between(0, 1) == 0) return factor;
    return symbol.expr.bounds().low > 0 ? times(symbol, factor) : sum(symbol, factor);
  }
  /// Mostly the extents, since those divide flat indices as reshapes do.
  Formula divisor() {
    const Formula first = between(0, 2) == 0 ? positive_size() : extents_[between(0, kIndices - 1)];
    return between(0, 2) == 0 ? times(first, extents_[between(0, kIndices - 1)]) : first;
  }
  Formula flat_index() {
    Formula flat = variables_[kSymbols];
    for (int id = static_cast<int>(between(1, 2)); id < kIndices; ++id)
      flat = sum(times(flat, extents_[id]), variables_[kSymbols + id]);
    return flat;
  }

  std::mt19937_64 random_;
  std::vector<Formula> variables_, extents_;
};

template <class Check>
void for_random_formulas(Check check) {
  for (int seed = 0; seed < kSeeds && !testing::Test::HasFailure(); ++seed) {
    Formulas formulas(seed);
    const Formula formula = formulas.any(1 + seed % 3);
    SCOPED_TRACE(format("seed {}: {} became {}", seed, formula.text, to_string(formula.expr)));
    check(formulas, formula);
  }
}

TEST(Expr, SimplifyingKeepsTheValue) {
  for_random_formulas([](const Formulas& all, const Formula& f) { EXPECT_EQ(all.evaluate(f.expr), f.values); });
}

TEST(Expr, BoundsHoldEveryValue) {
  for_random_formulas([](const Formulas&, const Formula& f) {
    for (const Bounds bounds : {f.expr.bounds(), f.expr.tight_bounds()}) {
      EXPECT_LE(bounds.low, std::ranges::min(f.values));
      EXPECT_GE(bounds.high, std::ranges::max(f.values));
    }
  });
}

TEST(Expr, WhatCanBeNegativeIsNeverCalledNonnegative) {
  for_random_formulas([](const Formulas&, const Formula& f) {
    EXPECT_FALSE((f.expr - std::ranges::min(f.values) - 1).is_nonnegative());
    EXPECT_FALSE((std::ranges::max(f.values) - 1 - f.expr).is_nonnegative());
  });
}

TEST(Expr, SubstitutingSomeVariablesKeepsTheValue) {
  for_random_formulas([](const Formulas& all, const Formula& f) {
    for (const Atom::Kind kind : {Atom::Kind::symbol, Atom::Kind::index}) {
      const Expr narrowed = f.expr.substitute([&](const Atom& variable) -> std::optional<Expr> {
        if (variable.kind != kind) return std::nullopt;
        return all.variable(variable.id + (kind == Atom::Kind::index ? kSymbols : 0)).values[0];
      });
      EXPECT_EQ(all.evaluate(narrowed)[0], f.values[0]);
    }
  });
}

TEST(Expr, AStrideTimesItsIndexIsAllThatTheIndexAdds) {
  int strided = 0;
  for_random_formulas([&](const Formulas& all, const Formula& f) {
    const std::optional<Expr> stride = f.expr.stride_of(0);
    if (!stride || *stride == 0) return;
    ++strided;
    EXPECT_FALSE(stride->uses_index(0));
    EXPECT_EQ(all.evaluate(f.expr.with_index(0, 0) + *stride * all.variable(kSymbols).expr), f.values);
  });
  EXPECT_GT(strided, kSeeds / 50);
}

TEST(Expr, CommonIsTheSizeThatBroadcastingGives) {
  const Expr a = Expr::symbol(0);
  const Expr b = Expr::symbol(1);
  const std::vector<Expr> sizes{0, 1, 3, a, b, a + 2, min(a, 3), min(a, 1), min(a, b), 2 * b, common(a, b)};
  for (std::int64_t point = 0; point < 36; ++point) {
    const std::array<std::int64_t, 2> symbols{point / 6, point % 6};
    const auto broadcasts = [](std::int64_t x, std::int64_t y) { return x == y || x == 1 || y == 1; };
    for (const Expr& first : sizes) {
      for (const Expr& second : sizes) {
        const std::int64_t x = first.evaluate(symbols);
        const std::int64_t y = second.evaluate(symbols);
        const bool uses_common = first == sizes.back() || second == sizes.back();
        if (!broadcasts(x, y) || (uses_common && !broadcasts(symbols[0], symbols[1]))) continue;
        EXPECT_EQ(common(first, second).evaluate(symbols), x == 1 ? y : x)
            << to_string(first) << " and " << to_string(second) << " at " << join(symbols);
      }
    }
  }
}

TEST(Expr, CoordinatesComeBackFromAFlatIndex) {
  const Expr width = Expr::symbol(0, {1, kLargestSize});
  const Expr row = Expr::index(0, 7);
  const Expr column = Expr::index(1, width);
  EXPECT_EQ(to_string(floordiv(row * width + column, width)), "i0");
  EXPECT_EQ(to_string(mod(row * width + column, width)), "i1");
  EXPECT_EQ(to_string(floordiv(floordiv(width, 2), 3)), "floordiv(s0, 6)");
  EXPECT_TRUE((width - 1 - column).is_nonnegative());
}

TEST(Expr, TheEndsOfInt64AreLimitsOrErrors) {
  using Limits = std::numeric_limits<std::int64_t>;
  const Expr size = Expr::symbol(0);
  EXPECT_EQ(min(size * size, Limits::max()), size * size);
  EXPECT_EQ(max(size, Limits::min()), size);
  EXPECT_THROW(Expr(Limits::max()) + 1, Error);
  EXPECT_THROW(static_cast<void>((size * size).evaluate(std::array{kLargestSize})), Error);
}

}  // namespace
}  // namespace isobit
