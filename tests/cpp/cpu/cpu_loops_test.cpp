// The CPU's vector loops and its evaluation of positions, against their plain definitions.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/grid.hpp"
#include "math/ops.hpp"

namespace isobit::cpu {
namespace {

using ir::Fn;

bool have_same_bits(float a, float b) {
  return math::to_bits(a) == math::to_bits(b) || (std::isnan(a) && std::isnan(b));
}

float apply(Fn fn, float a, float b = 0) {
  switch (fn) {
    case Fn::exp: return math::exp(a);
    case Fn::tanh: return math::tanh(a);
    case Fn::sigmoid: return math::sigmoid(a);
    case Fn::silu: return math::silu(a);
    case Fn::gelu: return math::gelu(a);
    case Fn::add: return math::add(a, b);
    case Fn::mul: return math::mul(a, b);
    case Fn::min: return math::min(a, b);
    default: return math::max(a, b);
  }
}

constexpr std::array kActivations{Fn::exp, Fn::tanh, Fn::sigmoid, Fn::silu, Fn::gelu};
constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(CpuLoops, ActivationsHaveTheLibrarysBits) {
  std::vector<float> x{0.0F, -0.0F, kInfinity, -kInfinity, 15.0F, -15.0F, 120.0F, -120.0F};
  for (std::uint64_t bits = 1; bits < std::uint64_t{1} << 32U; bits += 16381) x.push_back(math::float_from_bits(bits));
  std::vector<float> y(x.size());
  const Rows operand{x.data(), 0};
  for (const Isa* isa : supported_isas()) {
    for (const Fn fn : kActivations) {
      isa->map(fn, DType::f32, DType::f32)(y.data(), &operand, 1, std::ssize(x));
      for (std::size_t i = 0; i < x.size(); ++i)
        ASSERT_TRUE(have_same_bits(y[i], apply(fn, x[i]))) << isa->name << ": " << name_of(fn) << " of " << x[i];
    }
  }
}

/// Each operand fills a row, so that no unusual neighbour sends it to the library's form.
template <class T, class Function>
void expect_as_the_library(Fn fn, DType dtype, const std::vector<T>& as, const std::vector<T>& bs, Function function) {
  constexpr std::int64_t kCount = 35;
  for (const Isa* isa : supported_isas()) {
    const MapLoop loop = isa->map(fn, dtype, dtype);
    for (const T a : as) {
      for (const T b : bs) {
        const std::vector<T> first(kCount, a), second(kCount, b);
        const std::array<Rows, 2> operands{{{first.data(), 0}, {second.data(), 0}}};
        std::vector<T> found(kCount);
        loop(found.data(), operands.data(), 1, kCount);
        const T expected = function(a, b);
        const auto is_right = [&](T x) {
          return (x == expected && std::signbit(x) == std::signbit(expected)) ||
                 (std::isnan(x) && std::isnan(expected));
        };
        ASSERT_TRUE(std::ranges::all_of(found, is_right)) << isa->name << ": " << name_of(fn) << " " << a << " " << b;
      }
    }
  }
}

std::vector<float> floats_at_steps_of(std::uint64_t step) {
  std::vector<float> x;
  for (const float edge : {0.0F, 0.5F, 1.0F, 2.0F, 3.0F, 0x1p24F, 0x1p30F, 0x1p-149F, 0x1.fffffep127F, kInfinity})
    x.insert(x.end(), {edge, -edge, std::nextafter(edge, 0.0F), -std::nextafter(edge, kInfinity)});
  for (std::uint64_t bits = 1; bits < std::uint64_t{1} << 32U; bits += step) x.push_back(math::float_from_bits(bits));
  return x;
}

TEST(CpuLoops, BranchlessFormsHaveTheLibrarysBits) {
  const std::vector<float> many = floats_at_steps_of(400009), few = floats_at_steps_of(30000001);
  std::vector<double> doubles;
  for (const float x : many) doubles.insert(doubles.end(), {x, x / 3.0});
  const auto sin = [](auto x, auto) { return math::sin(x); };
  const auto cos = [](auto x, auto) { return math::cos(x); };
  expect_as_the_library(Fn::sin, DType::f32, many, {0}, sin);
  expect_as_the_library(Fn::cos, DType::f32, many, {0}, cos);
  expect_as_the_library(Fn::sin, DType::f64, doubles, {0}, sin);
  expect_as_the_library(Fn::cos, DType::f64, doubles, {0}, cos);
  expect_as_the_library(Fn::pow, DType::f32, few, few, [](float x, float y) { return math::pow(x, y); });

  using math::i64;
  std::vector<i64> integers{std::numeric_limits<i64>::min()};
  for (const i64 edge : {i64{1}, i64{6}, i64{46341}, (i64{1} << 31) - 1, i64{1} << 32, i64{1} << 53})
    integers.insert(integers.end(), {edge - 1, edge, edge + 1, -edge - 1, -edge, 1 - edge});
  expect_as_the_library(Fn::div, DType::i64, integers, integers, [](i64 a, i64 b) { return math::div(a, b); });
  expect_as_the_library(Fn::rem, DType::i64, integers, integers, [](i64 a, i64 b) { return math::rem(a, b); });
}

// It takes a minute. AVX2 runs the library's form for all but tame arguments, and AVX-512 never does.
TEST(DISABLED_CpuLoopsSweep, ActivationsAgreeOnEveryFloat) {
  const std::vector<const Isa*> isas = supported_isas();
  if (isas.size() < 3) GTEST_SKIP() << "this CPU has no AVX-512";
  std::vector<float> x(4096);
  std::vector<float> expected(x.size());
  std::vector<float> found(x.size());
  const Rows operand{x.data(), 0};
  for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32U;) {
    for (float& value : x) value = math::float_from_bits(bits++);
    for (const Fn fn : kActivations) {
      isas[1]->map(fn, DType::f32, DType::f32)(expected.data(), &operand, 1, std::ssize(x));
      isas[2]->map(fn, DType::f32, DType::f32)(found.data(), &operand, 1, std::ssize(x));
      if (std::memcmp(found.data(), expected.data(), x.size() * sizeof(float)) == 0) continue;
      ASSERT_TRUE(std::ranges::equal(found, expected, have_same_bits)) << name_of(fn) << " near " << x[0];
    }
  }
}

float plain_tree(Fn fn, const float* terms, std::int64_t stride, std::uint64_t count) {
  if (count == 1) return *terms;
  const std::uint64_t left = std::bit_ceil(count) / 2;
  return apply(fn, plain_tree(fn, terms, stride, left), plain_tree(fn, terms + left * stride, stride, count - left));
}

/// Numbers near ±1, which no long product overflows; zeros of both signs; or numbers with a few NaN.
std::vector<float> random_terms(std::mt19937& random, std::int64_t count, int flavour) {
  std::vector<float> terms(count);
  for (float& term : terms) {
    term = flavour == 1 ? 0 : std::uniform_real_distribution<float>(0.9F, 1.1F)(random);
    if (random() % 32 != 0) term = -term;
    if (flavour == 2 && random() % 100 == 0) term = std::nanf("");
  }
  return terms;
}

TEST(CpuLoops, TreesAreBalancedAtEverySize) {
  std::mt19937 random(1);
  for (std::int64_t length = 1; length < 1100; length += 1 + length / 70) {
    const std::int64_t lanes = 1 + random() % 35;
    const std::vector<float> terms = random_terms(random, (length + 3) * (lanes + 3), static_cast<int>(random() % 3));
    std::vector<float> scratch(length * lanes + kWidestVector);
    std::vector<float> across(lanes);
    std::vector<float> down(lanes);
    for (const Isa* isa : supported_isas()) {
      for (const Fn fn : {Fn::add, Fn::mul, Fn::min, Fn::max}) {
        isa->tree(fn, DType::f32, true)(across.data(), {terms.data(), length + 3}, lanes, length, scratch.data());
        isa->tree(fn, DType::f32, false)(down.data(), {terms.data(), lanes + 3}, length, lanes, scratch.data());
        for (std::int64_t lane = 0; lane < lanes; ++lane) {
          ASSERT_TRUE(have_same_bits(across[lane], plain_tree(fn, &terms[lane * (length + 3)], 1, length)) &&
                      have_same_bits(down[lane], plain_tree(fn, &terms[lane], lanes + 3, length)))
              << isa->name << ": " << name_of(fn) << " of " << length;
        }
      }
    }
  }
}

TEST(CpuLoops, ACopyMovesItsPlaneAndNothingElse) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const std::int64_t rows = 1 + random() % 40;
    const std::int64_t columns = 1 + random() % 40;
    const std::array<Steps, 3> layouts{{{columns + 1, 1}, {1, rows + 1}, {2 * columns, 2}}};
    const Steps to = layouts.at(trial % 3);
    const Steps from = layouts.at(trial / 3 % 3);
    const auto size = [&](Steps steps) { return (rows - 1) * steps.row + (columns - 1) * steps.column + 1; };
    const std::vector<float> source = random_terms(random, size(from), 0);
    std::vector<float> expected(size(to) + kWidestVector);
    for (std::int64_t i = 0; i < rows * columns; ++i)
      expected[i / columns * to.row + i % columns * to.column] =
          source[i / columns * from.row + i % columns * from.column];
    for (const Isa* isa : supported_isas()) {
      std::vector<float> found(expected.size());
      isa->copy(found.data(), to, source.data(), from, rows, columns);
      ASSERT_EQ(found, expected) << isa->name << ", trial " << trial;
    }
  }
}

Expr random_position(std::mt19937& random, int depth) {
  const auto small = [&] { return static_cast<std::int64_t>(random() % 15) - 5; };
  const std::array<Expr, 3> variables{Expr::index(0, 100), Expr::index(1, 100), Expr::symbol(0, {1, 9})};
  if (depth == 0) return variables.at(random() % 3) * small() + small();
  const Expr a = random_position(random, depth - 1);
  const Expr b = random_position(random, depth - 1);
  switch (random() % 6) {
    case 0: return a * b;
    case 1: return min(a, b);
    case 2: return floordiv(a, small() + 6) + b;
    case 3: return mod(a, variables[2]) * small() + b;
    case 4: return floordiv(a, variables[0] + 1);
    default: return a + b;
  }
}

TEST(Grid, GivesThePositionOfEveryElement) {
  std::mt19937 random(3);
  const Ints symbols{7};
  for (int trial = 0; trial < 300; ++trial) {
    const Expr position = random_position(random, trial % 4);
    const Grid grid(position, {0, 1});
    const Tile tile{{trial % 50, trial % 31}, 20, 30};
    Ints starts(tile.rows);
    Ints offsets(tile.columns);
    grid.row_starts(tile, symbols, starts.data());
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      if (row == 0 || !grid.has_rows_alike()) grid.column_offsets(tile, row, symbols, offsets.data());
      for (std::int64_t column = 0; column < tile.columns; ++column) {
        ASSERT_EQ(starts[row] + offsets[column],
                  position.evaluate(symbols, Ints{tile.index[0] + row, tile.index[1] + column}))
            << to_string(position);
      }
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
