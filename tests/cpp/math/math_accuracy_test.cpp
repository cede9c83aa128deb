// The float and double functions against long double libm. Each test records its largest error as a property,
// which --gtest_output=json shows.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <random>
#include <string>
#include <vector>

#include "math/ops.hpp"

namespace {

namespace math = isobit::math;
using Exact = long double;

constexpr int sample_count = 60'000;
constexpr Exact pi = std::numbers::pi_v<Exact>;

// Infinite where a NaN, an infinity or the sign of a zero is wrong.
template <class T>
double ulp_error(T actual, Exact expected) {
  using Limits = std::numeric_limits<T>;
  if (std::isnan(expected) || std::isnan(actual)) return std::isnan(expected) == std::isnan(actual) ? 0 : INFINITY;
  if (std::signbit(expected) != std::signbit(actual)) return INFINITY;
  if (std::isinf(actual) || expected == 0) return actual == T(expected) ? 0 : INFINITY;
  const int exponent = std::max(std::ilogb(expected), Limits::min_exponent - 1);
  return double(std::ldexp(std::abs(actual - expected), Limits::digits - 1 - exponent));
}

template <class T>
T with_random_bits(std::mt19937_64& random) {
  if constexpr (sizeof(T) == 4)
    return math::float_from_bits(math::u32(random()));
  else
    return math::double_from_bits(random());
}

template <class T>
T uniform(std::mt19937_64& random, double bound) {
  return T(std::ldexp(Exact(math::i64(random())), -63) * bound);
}

// Special values, and both sides of every place where a function changes its method, overflows or underflows.
template <class T>
std::vector<T> edge_values() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {Limits::quiet_NaN(), -Limits::quiet_NaN()};
  for (const T edge : {T(0),
                       Limits::min(),
                       Limits::epsilon(),
                       T(0.5),
                       T(0.625),
                       T(1),
                       std::numbers::sqrt2_v<T>,
                       T(2),
                       T(3),
                       T(6),
                       T(11.25),
                       T(15),
                       T(20),
                       T(21.625),
                       T(38.875),
                       T(40),
                       T(120),
                       T(760),
                       T(0x1p30),
                       1 / Limits::epsilon(),
                       std::log(Limits::max()),
                       std::log(Limits::min()),
                       std::log(Limits::denorm_min()),
                       Limits::max()}) {
    for (const T value : {std::nextafter(edge, -Limits::infinity()), edge, std::nextafter(edge, Limits::infinity())}) {
      values.insert(values.end(), {value, -value});
    }
  }
  return values;
}

template <class T>
std::vector<T> arguments() {
  std::mt19937_64 random(1);
  std::vector<T> values = edge_values<T>();
  for (int i = 0; i < sample_count; ++i) {
    values.push_back(with_random_bits<T>(random));
    values.push_back(uniform<T>(random, std::ldexp(1.0, i % 12 - 1)));
    values.push_back(uniform<T>(random, std::ldexp(1.0, i % 80 - 40)));
  }
  return values;
}

Exact exact_sigmoid(Exact x) { return 1 / (1 + std::exp(-x)); }
Exact gated(Exact x, Exact gate) { return x == -INFINITY ? -0.0L : x * gate; }
Exact exact_silu(Exact x) { return gated(x, exact_sigmoid(x)); }

// In the negative tail, these two would magnify the rounding of their argument to long double beyond a double's ulp.
// Each therefore corrects for that rounding to first order. Constants are split into a long double and the rest.
Exact exact_gelu(Exact x) {
  constexpr Exact root_half = 0xb.504f333f9de6484p-4L, root_half_rest = 1.895032559e-20L;
  const Exact z = -x * root_half;
  if (!(std::abs(x) < 50)) return gated(x, std::erfc(z) / 2);
  const Exact rest = std::fma(-x, root_half, -z) - x * root_half_rest;
  return x * (std::erfc(z) / 2 - rest * std::exp(-z * z) / std::sqrt(pi));
}

Exact exact_gelu_tanh(Exact x) {
  constexpr Exact linear = 0xc.c42299ea1b28468p-3L, linear_rest = 5.351177756e-20L;  // sqrt(8 / pi)
  constexpr Exact cubic = 0x9.22279526c5a57a5p-7L, cubic_rest = -8.750062144e-22L;   // 0.044715 times that
  const Exact square = x * x;
  const Exact cube = square * x;
  const Exact z = linear * x + cubic * cube;
  if (!(x < -4 && x > -50)) return gated(x, exact_sigmoid(z));
  const Exact cube_rest = std::fma(square, x, -cube) + std::fma(x, x, -square) * x;
  const Exact rest = std::fma(cubic, cube, -z) + linear * x + linear_rest * x + cubic_rest * cube + cubic * cube_rest;
  return x * exact_sigmoid(z) * (1 + rest);
}

template <class T>
class MathAccuracy : public testing::Test {
 protected:
  struct Bounds {
    double for_float;
    double for_double;
  };

  void observe(double error, T x, T y = 0) {
    if (error > worst_.error) worst_ = {error, x, y};
  }

  void expect_within(Bounds ulps) {
    RecordProperty("ulps", std::to_string(worst_.error));
    EXPECT_LE(worst_.error, sizeof(T) == 4 ? ulps.for_float : ulps.for_double)
        << testing::PrintToString(worst_.x) << ", " << testing::PrintToString(worst_.y);
  }

  // Not inlined: at -O1, g++ rejects a call to an always_inline function whose target it learns too late.
  [[gnu::noinline]] void check(T (*function)(T), Exact (*reference)(Exact), Bounds ulps) {
    static const std::vector<T> values = arguments<T>();
    for (const T x : values) observe(ulp_error(function(x), reference(x)), x);
    expect_within(ulps);
  }

 private:
  struct Observation {
    double error = 0;
    T x = 0;
    T y = 0;
  };
  Observation worst_;
};

using FloatingTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(MathAccuracy, FloatingTypes);

TYPED_TEST(MathAccuracy, Exp) { this->check(math::exp, std::exp, {2, 2}); }
TYPED_TEST(MathAccuracy, Expm1) { this->check(math::expm1, std::expm1, {3, 3}); }
TYPED_TEST(MathAccuracy, Log) { this->check(math::log, std::log, {2, 2}); }
TYPED_TEST(MathAccuracy, Log1p) { this->check(math::log1p, std::log1p, {2, 2}); }
TYPED_TEST(MathAccuracy, Tanh) { this->check(math::tanh, std::tanh, {2, 2}); }
TYPED_TEST(MathAccuracy, Erf) { this->check(math::erf, std::erf, {2, 2}); }
TYPED_TEST(MathAccuracy, Sigmoid) { this->check(math::sigmoid, exact_sigmoid, {3, 3}); }
TYPED_TEST(MathAccuracy, Silu) { this->check(math::silu, exact_silu, {4, 4}); }
TYPED_TEST(MathAccuracy, Gelu) { this->check(math::gelu, exact_gelu, {7, 5}); }
TYPED_TEST(MathAccuracy, GeluTanh) { this->check(math::gelu_tanh, exact_gelu_tanh, {4, 4}); }
TYPED_TEST(MathAccuracy, Sin) { this->check(math::sin, std::sin, {0.501, 2}); }
TYPED_TEST(MathAccuracy, Cos) { this->check(math::cos, std::cos, {0.501, 2}); }
TYPED_TEST(MathAccuracy, Atan) { this->check(math::atan, std::atan, {2, 2}); }

TYPED_TEST(MathAccuracy, SinAndCosBesideTheirZeros) {
  using T = TypeParam;
  std::mt19937_64 random(2);
  // No double lies closer to a multiple of pi/2 than the first value.
  std::vector<T> values = {T(sizeof(T) == 8 ? std::ldexp(6381956970095103.0, 797) : 0)};
  for (int i = 0; i < sample_count; ++i) values.push_back(T(Exact(random() >> (12 + i % 50)) * pi / 2));
  for (const T x : values) {
    this->observe(ulp_error(math::sin(x), std::sin(Exact(x))), x);
    this->observe(ulp_error(math::cos(x), std::cos(Exact(x))), x);
  }
  this->expect_within({0.501, 2});
}

TYPED_TEST(MathAccuracy, Pow) {
  using T = TypeParam;
  const auto observe = [this](T x, T y) {
    this->observe(ulp_error(math::pow(x, y), std::pow(Exact(x), Exact(y))), x, y);
  };
  const std::vector<T> edges = edge_values<T>();
  for (const T x : edges) {
    for (const T y : edges) observe(x, y);
  }
  std::mt19937_64 random(3);
  const double log_range = -std::log(double(std::numeric_limits<T>::denorm_min()));
  for (int i = 0; i < sample_count; ++i) {
    // Exponents that spread the results over the whole range, where the error of log(x) counts most.
    for (const T x : {std::abs(with_random_bits<T>(random)), 1 + uniform<T>(random, std::ldexp(1.0, -(i % 20)))}) {
      observe(x, uniform<T>(random, log_range) / std::log(x));
    }
    observe(uniform<T>(random, 10), std::round(uniform<T>(random, 40)));
  }
  this->expect_within({0.501, 1});
}

TYPED_TEST(MathAccuracy, PowKeepsExactResultsExact) {
  using T = TypeParam;
  constexpr auto kExactBelow = static_cast<std::int64_t>(1 / std::numeric_limits<T>::epsilon());
  for (std::int64_t whole = 2; whole < 1000; ++whole) {
    const auto base = static_cast<T>(whole);
    EXPECT_EQ(math::pow(base * base, T(0.5)), base);
    T exponent = 1;
    for (std::int64_t power = whole; power < kExactBelow; power *= whole) {
      EXPECT_EQ(math::pow(base, exponent++), static_cast<T>(power));
    }
  }
}

TYPED_TEST(MathAccuracy, RemIsExact) {
  using T = TypeParam;
  const auto observe = [this](T x, T y) {
    this->observe(ulp_error(math::rem(x, y), std::fmod(Exact(x), Exact(y))), x, y);
  };
  const std::vector<T> edges = edge_values<T>();
  for (const T x : edges) {
    for (const T y : edges) observe(x, y);
  }
  std::mt19937_64 random(4);
  for (int i = 0; i < sample_count; ++i) {
    const T x = with_random_bits<T>(random);
    const T small = uniform<T>(random, 100);
    observe(x, with_random_bits<T>(random));
    observe(small, uniform<T>(random, 10));
  }
  this->expect_within({0, 0});
}

}  // namespace
