// Every float of magnitude 2^-12 to 2^7, where the functions are neither linear nor saturated, against double libm.
// This takes minutes, so it runs only with --gtest_also_run_disabled_tests. Run it after changing a function.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "math/ops.hpp"

namespace {

namespace math = isobit::math;

// For finite or overflowing results. Infinity counts as the number after the largest finite one.
template <int FractionBits, int Bias>
double ulp_error(float actual, double expected) {
  const double overflow = math::detail::power_of_two<double>(Bias + 1);
  const double clamped = std::clamp(expected, -overflow, overflow);
  const int exponent = std::clamp(int(math::to_bits(std::abs(clamped)) >> 52) - 1023, 1 - Bias, Bias);
  const double difference = std::clamp<double>(actual, -overflow, overflow) - clamped;
  return std::abs(difference) * math::detail::power_of_two<double>(FractionBits - exponent);
}

using Function = float (*)(float);

// A NaN from a function stays in `worst`, and fails the test.
// Not inlined: at -O1, g++ rejects a call to an always_inline function whose target it learns too late.
[[gnu::noinline]] void sweep(Function accurate, Function coarse, double (*reference)(double), double ulps) {
  double worst = 0;
  double worst_f16 = 0;
  double worst_bf16 = 0;
  for (math::u32 bits = math::to_bits(0x1p-12f); bits <= math::to_bits(0x1p7f); ++bits) {
    for (const float x : {math::float_from_bits(bits), -math::float_from_bits(bits)}) {
      const double expected = reference(x);
      if (std::isnan(expected)) continue;
      worst = math::max(worst, ulp_error<23, 127>(accurate(x), expected));
      if (coarse == nullptr) continue;
      const float unrounded = coarse(x);
      worst_f16 = math::max(worst_f16, ulp_error<10, 15>(math::round_to_f16(unrounded), expected));
      worst_bf16 = math::max(worst_bf16, ulp_error<7, 127>(math::round_to_bf16(unrounded), expected));
    }
  }
  testing::Test::RecordProperty("ulps", std::to_string(worst));
  EXPECT_LE(worst, ulps);
  if (coarse == nullptr) return;
  testing::Test::RecordProperty("f16", std::to_string(worst_f16));
  testing::Test::RecordProperty("bf16", std::to_string(worst_bf16));
  EXPECT_LT(worst_f16, 1);
  EXPECT_LT(worst_bf16, 1);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_tanh(double x) { return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)); }

TEST(DISABLED_MathSweep, Exp) { sweep(math::exp, math::coarse::exp, std::exp, 2); }
TEST(DISABLED_MathSweep, Expm1) { sweep(math::expm1, nullptr, std::expm1, 3); }
TEST(DISABLED_MathSweep, Log) { sweep(math::log, nullptr, std::log, 2); }
TEST(DISABLED_MathSweep, Log1p) { sweep(math::log1p, nullptr, std::log1p, 2); }
TEST(DISABLED_MathSweep, Tanh) { sweep(math::tanh, math::coarse::tanh, std::tanh, 2); }
TEST(DISABLED_MathSweep, Erf) { sweep(math::erf, math::coarse::erf, std::erf, 2); }
TEST(DISABLED_MathSweep, Sigmoid) { sweep(math::sigmoid, math::coarse::sigmoid, sigmoid, 3); }
TEST(DISABLED_MathSweep, Silu) { sweep(math::silu, math::coarse::silu, silu, 4); }
TEST(DISABLED_MathSweep, Gelu) { sweep(math::gelu, math::coarse::gelu, gelu, 7); }
TEST(DISABLED_MathSweep, GeluTanh) { sweep(math::gelu_tanh, math::coarse::gelu_tanh, gelu_tanh, 4); }
TEST(DISABLED_MathSweep, Atan) { sweep(math::atan, nullptr, std::atan, 2); }

}  // namespace
