// The coarse forms against long double libm. Each test records its largest errors as properties.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <string>

#include "math/ops.hpp"

namespace {

namespace math = isobit::math;
namespace coarse = isobit::math::coarse;
using Exact = long double;

struct HalfType {
  const char* name;
  int fraction_bits;
  int min_exponent;
  float (*widen)(math::u16);
  float (*round)(float);
};

const HalfType half_types[] = {
    {"f16", 10, -14, math::f16_to_float, math::round_to_f16},
    {"bf16", 7, -126, math::bf16_to_float, math::round_to_bf16},
};

// Infinite where a NaN or the sign is wrong. Infinity counts as the number after the largest finite one.
double ulp_error(float actual, Exact expected, const HalfType& type) {
  if (std::isnan(expected) || std::isnan(actual)) return std::isnan(expected) == std::isnan(actual) ? 0 : INFINITY;
  if (std::signbit(expected) != std::signbit(actual)) return INFINITY;
  const Exact overflow = std::ldexp(1.0L, 2 - type.min_exponent);
  const Exact magnitude = std::min(std::abs(expected), overflow);
  const int exponent = std::clamp(std::ilogb(magnitude), type.min_exponent, 1 - type.min_exponent);
  return double(
      std::ldexp(std::abs(std::min<Exact>(std::abs(actual), overflow) - magnitude), type.fraction_bits - exponent));
}

// Not inlined: at -O1, g++ rejects a call to an always_inline function whose target it learns too late.
[[gnu::noinline]] void expect_within_one_ulp(float (*function)(float), Exact (*reference)(Exact)) {
  for (const HalfType& type : half_types) {
    double worst = 0;
    float worst_at = 0;
    const auto observe = [&](float x) {
      const double error = ulp_error(type.round(function(x)), reference(x), type);
      if (error > worst) {
        worst = error;
        worst_at = x;
      }
    };
    for (int bits = 0; bits < 0x10000; ++bits) observe(type.widen(math::u16(bits)));
    testing::Test::RecordProperty(type.name, std::to_string(worst));

    // An epilogue passes its float32 accumulator, so the bound must also hold between those inputs.
    std::mt19937 random(1);
    for (int i = 0; i < 50'000; ++i) {
      observe(math::float_from_bits(math::u32(random())));
      observe(std::ldexp(float(math::i32(random())), i % 8 - 31));
    }
    EXPECT_LT(worst, 1) << type.name << " at " << worst_at;

    for (const float x : {0.0f, -0.0f, INFINITY, -INFINITY})
      EXPECT_EQ(type.round(function(x)), reference(x)) << type.name << " at " << x;
  }
}

Exact exact_sigmoid(Exact x) { return 1 / (1 + std::exp(-x)); }
Exact gated(Exact x, Exact gate) { return x == -INFINITY ? -0.0L : x * gate; }
Exact exact_silu(Exact x) { return gated(x, exact_sigmoid(x)); }
Exact exact_gelu(Exact x) { return gated(x, std::erfc(-x / std::numbers::sqrt2_v<Exact>) / 2); }
Exact exact_gelu_tanh(Exact x) {
  return gated(x, exact_sigmoid(std::sqrt(8 / std::numbers::pi_v<Exact>) * (x + 0.044715L * x * x * x)));
}

TEST(MathCoarse, Exp) { expect_within_one_ulp(coarse::exp, std::exp); }
TEST(MathCoarse, Tanh) { expect_within_one_ulp(coarse::tanh, std::tanh); }
TEST(MathCoarse, Sigmoid) { expect_within_one_ulp(coarse::sigmoid, exact_sigmoid); }
TEST(MathCoarse, Erf) { expect_within_one_ulp(coarse::erf, std::erf); }
TEST(MathCoarse, Gelu) { expect_within_one_ulp(coarse::gelu, exact_gelu); }
TEST(MathCoarse, GeluTanh) { expect_within_one_ulp(coarse::gelu_tanh, exact_gelu_tanh); }
TEST(MathCoarse, Silu) { expect_within_one_ulp(coarse::silu, exact_silu); }

TEST(MathCoarse, ExpNonpositiveIsExactAtTheEnds) {
  EXPECT_EQ(coarse::exp_nonpositive(0.0f), 1.0f);
  EXPECT_EQ(coarse::exp_nonpositive(-0.0f), 1.0f);
  for (const float x : {-88.0f, -88.5f, -1e4f, -3e38f, -INFINITY})
    EXPECT_EQ(math::to_bits(coarse::exp_nonpositive(x)), 0u) << x;
  for (const math::u32 bits : {0x7fc00000u, 0xffc00000u, 0x7fffffffu, 0xffc00123u}) {
    EXPECT_TRUE(std::isnan(coarse::exp_nonpositive(math::float_from_bits(bits))));
  }
}

TEST(MathCoarse, ExpNonpositiveHasSmallRelativeError) {
  double worst = 0;
  for (int step = 0; step <= 87 * 4096; ++step) {
    const float x = float(-step) / 4096;
    const float actual = coarse::exp_nonpositive(x);
    ASSERT_LE(actual, 1.0f) << x;
    worst = std::max(worst, std::abs(actual / std::exp(double(x)) - 1));
  }
  RecordProperty("relative", std::to_string(worst));
  EXPECT_LT(worst, 1.1e-4);
}

}  // namespace
