// The replay of Hopper's ex2.approx, against what an H100 gave.
#include "math/hopper_exp2.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>

namespace {

using isobit::math::hopper_exp2;

std::uint64_t checksum_of_fractions(float sign) {
  std::uint64_t sum = 0;
  for (std::uint64_t i = 0; i < 1U << 23U; ++i)
    sum += (2 * i + 1) * isobit::math::to_bits(hopper_exp2(sign * static_cast<float>(i) * 0x1p-23F));
  return sum;
}

TEST(HopperExp2, GivesTheRecordedResultOfEveryFraction) {
  EXPECT_EQ(checksum_of_fractions(1), 0x7514e0e917ab950eU);
  EXPECT_EQ(checksum_of_fractions(-1), 0xe008a57356546af3U);
}

TEST(HopperExp2, ScalesByWholePowersAndFlushesSubnormals) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(hopper_exp2(-100.375F), std::ldexp(hopper_exp2(-0.375F), -100));
  EXPECT_EQ(hopper_exp2(-0x1p-30F), 1);
  EXPECT_EQ(hopper_exp2(-126), 0x1p-126F);
  EXPECT_EQ(hopper_exp2(-126.00001F), 0);
  EXPECT_EQ(hopper_exp2(-kInfinity), 0);
  EXPECT_EQ(hopper_exp2(128), kInfinity);
  EXPECT_TRUE(std::isnan(hopper_exp2(std::numeric_limits<float>::quiet_NaN())));
}

}  // namespace
