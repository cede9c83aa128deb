// The operations that have one right answer: conversions, integers, min, max and rounding.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "math/ops.hpp"

namespace {

namespace math = isobit::math;
using math::i64;
using math::to_bits;
using math::u16;
using math::u32;
using math::u64;

constexpr i64 lowest = std::numeric_limits<i64>::min();
constexpr i64 highest = std::numeric_limits<i64>::max();
constexpr u64 all_ones = ~u64(0);

struct HalfType {
  int fraction_bits;
  int bias;
  u16 infinity;
  float (*widen)(u16);
  u16 (*narrow)(float);
  float (*round)(float);

  // By the format's definition, reading infinity as the next power of two.
  double value(int bits) const {
    const int field = bits >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    if (field == 0) return std::ldexp(fraction, 1 - bias - fraction_bits);
    return std::ldexp(fraction + (1 << fraction_bits), field - bias - fraction_bits);
  }

  void expect_rounds(float x, int bits) const {
    EXPECT_EQ(narrow(x), bits) << x;
    EXPECT_EQ(narrow(-x), bits | 0x8000) << x;
    EXPECT_EQ(to_bits(round(x)), to_bits(widen(u16(bits)))) << x;
    EXPECT_EQ(to_bits(round(-x)), to_bits(-widen(u16(bits)))) << x;
  }
};

const HalfType half_types[] = {
    {10, 15, 0x7c00, math::f16_to_float, math::float_to_f16, math::round_to_f16},
    {7, 127, 0x7f80, math::bf16_to_float, math::float_to_bf16, math::round_to_bf16},
};

TEST(MathHalf, WidensEveryValue) {
  for (const HalfType& type : half_types) {
    for (u16 bits = 0; bits < type.infinity; ++bits) {
      ASSERT_EQ(to_bits(type.widen(bits)), to_bits(float(type.value(bits))));
      ASSERT_EQ(to_bits(type.widen(bits | 0x8000)), to_bits(-float(type.value(bits))));
    }
    EXPECT_EQ(type.widen(type.infinity), INFINITY);
    for (u16 bits = type.infinity + 1; bits < 0x8000; ++bits) ASSERT_TRUE(std::isnan(type.widen(bits)));
  }
}

TEST(MathHalf, RoundsToNearestEvenAroundEveryMidpoint) {
  for (const HalfType& type : half_types) {
    for (int bits = 0; bits < type.infinity && !HasFailure(); ++bits) {
      const float midpoint = float((type.value(bits) + type.value(bits + 1)) / 2);
      type.expect_rounds(float(type.value(bits)), bits);
      type.expect_rounds(std::nextafter(midpoint, 0.0f), bits);
      type.expect_rounds(midpoint, bits + (bits & 1));
      type.expect_rounds(std::nextafter(midpoint, INFINITY), bits + 1);
    }
    type.expect_rounds(std::numeric_limits<float>::denorm_min(), 0);
    type.expect_rounds(std::numeric_limits<float>::max(), type.infinity);
    type.expect_rounds(INFINITY, type.infinity);
  }
}

TEST(MathHalf, NarrowsEveryNanAlike) {
  for (const HalfType& type : half_types) {
    for (const u32 bits : {0x7f800001u, 0x7fc00000u, 0x7fffffffu, 0xff800001u, 0xffffffffu}) {
      EXPECT_EQ(type.narrow(math::float_from_bits(bits)), 0x7fff);
      EXPECT_TRUE(std::isnan(type.round(math::float_from_bits(bits))));
    }
  }
}

TEST(MathHalf, PacksTheFirstOperandLow) {
  EXPECT_EQ(math::pack_f16(1.0f, -2.0f), 0xc0003c00u);
  EXPECT_EQ(math::pack_bf16(1.0f, -2.0f), 0xc0003f80u);
}

TEST(MathHalf, RoundsDoublesOnceByWayOfOdd) {
  for (const HalfType& type : half_types) {
    for (int bits = 0; bits < type.infinity && !HasFailure(); ++bits) {
      const double midpoint = (type.value(bits) + type.value(bits + 1)) / 2;
      type.expect_rounds(math::to_float_odd(std::nextafter(midpoint, 0.0)), bits);
      type.expect_rounds(math::to_float_odd(midpoint), bits + (bits & 1));
      type.expect_rounds(-math::to_float_odd(-std::nextafter(midpoint, 1e300)), bits + 1);
    }
    type.expect_rounds(math::to_float_odd(1e300), type.infinity);
    type.expect_rounds(math::to_float_odd(1e-300), 0);
  }
  EXPECT_EQ(math::to_float_odd(double(INFINITY)), INFINITY);
  EXPECT_EQ(to_bits(math::to_float_odd(-0.0)), to_bits(-0.0f));
  EXPECT_TRUE(std::isnan(math::to_float_odd(double(NAN))));
}

TEST(MathHalf, RoundsIntegersToOdd) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 20'000; ++i) {
    // 24 bits that a float holds, and at most one lost bit anywhere below them.
    const int shift = 1 + i % 40;
    const u64 kept = (random() >> 40) | (1 << 23);
    const u64 lost = (u64(1) << (random() % u64(shift + 1))) >> 1;
    const u64 x = (kept << shift) | lost;
    const float expected = std::ldexp(float(kept | u64(lost != 0)), shift);
    ASSERT_EQ(math::to_float_odd(x), expected) << x;
    if (shift < 40) {
      ASSERT_EQ(math::to_float_odd(-i64(x)), -expected) << x;
    }
  }
  EXPECT_EQ(to_bits(math::to_float_odd(i64(0))), 0u);
  EXPECT_EQ(math::to_float_odd(lowest), -0x1p63f);
  EXPECT_EQ(math::to_float_odd(all_ones), std::nextafter(0x1p64f, 0.0f));
}

TEST(MathSaturate, TruncatesAndClampsToTheWidth) {
  EXPECT_EQ(math::to_signed(-1.9, 8), -1);
  EXPECT_EQ(math::to_signed(127.9, 8), 127);
  EXPECT_EQ(math::to_signed(128, 8), 127);
  EXPECT_EQ(math::to_signed(-128, 8), -128);
  EXPECT_EQ(math::to_signed(-1e9, 16), -32768);
  EXPECT_EQ(math::to_signed(0x1p63, 64), highest);
  EXPECT_EQ(math::to_signed(0x1p63 - 1024, 64), highest - 1023);
  EXPECT_EQ(math::to_signed(-INFINITY, 64), lowest);
  EXPECT_EQ(math::to_signed(NAN, 32), 0);

  EXPECT_EQ(math::to_unsigned(-3, 8), 0u);
  EXPECT_EQ(math::to_unsigned(254.9, 8), 254u);
  EXPECT_EQ(math::to_unsigned(256, 8), 255u);
  EXPECT_EQ(math::to_unsigned(0x1p64 - 2048, 64), all_ones - 2047);
  EXPECT_EQ(math::to_unsigned(INFINITY, 64), all_ones);
  EXPECT_EQ(math::to_unsigned(NAN, 64), 0u);
}

TEST(MathInteger, Wraps) {
  EXPECT_EQ(math::add(highest, 1LL), lowest);
  EXPECT_EQ(math::sub(lowest, 1LL), highest);
  EXPECT_EQ(math::mul(highest, 2LL), -2);
  EXPECT_EQ(math::fma(highest, 2LL, 5LL), 3);
  EXPECT_EQ(math::neg(lowest), lowest);
  EXPECT_EQ(math::abs(lowest), lowest);
  EXPECT_EQ(math::abs(-3LL), 3);
  EXPECT_EQ(math::neg(1ULL), all_ones);
}

TEST(MathInteger, DividesByAnything) {
  EXPECT_EQ(math::div(-7LL, 2LL), -3);
  EXPECT_EQ(math::rem(-7LL, 2LL), -1);
  EXPECT_EQ(math::div(7LL, 0LL), 0);
  EXPECT_EQ(math::rem(7LL, 0LL), 0);
  EXPECT_EQ(math::div(7LL, -1LL), -7);
  EXPECT_EQ(math::div(lowest, -1LL), lowest);
  EXPECT_EQ(math::rem(lowest, -1LL), 0);
  EXPECT_EQ(math::div(7ULL, 0ULL), 0u);
  EXPECT_EQ(math::rem(7ULL, 0ULL), 0u);
  EXPECT_EQ(math::div(all_ones, 2ULL), u64(highest));
}

TEST(MathInteger, RaisesToAnyPower) {
  EXPECT_EQ(math::pow(-3LL, 5LL), -243);
  EXPECT_EQ(math::pow(0LL, 0LL), 1);
  EXPECT_EQ(math::pow(2LL, 63LL), lowest);
  EXPECT_EQ(math::pow(2ULL, 64ULL), 0u);
  EXPECT_EQ(math::pow(2LL, -1LL), 0);
  EXPECT_EQ(math::pow(0LL, -1LL), 0);
  EXPECT_EQ(math::pow(1LL, -3LL), 1);
  EXPECT_EQ(math::pow(-1LL, -3LL), -1);
  EXPECT_EQ(math::pow(-1LL, lowest), 1);
}

TEST(MathInteger, ShiftsByAnyCount) {
  EXPECT_EQ(math::shift_left(-1LL, 63LL), lowest);
  EXPECT_EQ(math::shift_right(-8LL, 1LL), -4);
  EXPECT_EQ(math::shift_right(all_ones, 63ULL), 1u);
  for (const i64 count : {64LL, -1LL, lowest, 1LL << 32}) {
    EXPECT_EQ(math::shift_left(1LL, count), 0);
    EXPECT_EQ(math::shift_right(highest, count), 0);
    EXPECT_EQ(math::shift_right(lowest, count), -1);
    EXPECT_EQ(math::shift_right(all_ones, u64(count)), 0u);
  }
}

TEST(MathInteger, ComparesBySignedness) {
  EXPECT_TRUE(math::less(-1LL, 0LL));
  EXPECT_FALSE(math::less_equal(all_ones, 0ULL));
  EXPECT_EQ(math::min(-1LL, 0LL), -1);
  EXPECT_EQ(math::max(all_ones, 0ULL), all_ones);
}

template <class T>
class MathIeee : public testing::Test {};
using FloatingTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(MathIeee, FloatingTypes);

TYPED_TEST(MathIeee, MinAndMaxOrderZerosAndPropagateNan) {
  using T = TypeParam;
  const T ascending[] = {-INFINITY, -2.5, -0.0, 0.0, std::numeric_limits<T>::denorm_min(), 1, INFINITY};
  for (const T& a : ascending) {
    for (const T& b : ascending) {
      EXPECT_EQ(to_bits(math::min(a, b)), to_bits(&a < &b ? a : b));
      EXPECT_EQ(to_bits(math::max(a, b)), to_bits(&a < &b ? b : a));
    }
    for (const T nan : {T(NAN), -T(NAN)}) {
      EXPECT_TRUE(math::is_nan(math::min(a, nan)) && math::is_nan(math::min(nan, a)));
      EXPECT_TRUE(math::is_nan(math::max(a, nan)) && math::is_nan(math::max(nan, a)));
    }
  }
}

TYPED_TEST(MathIeee, RoundingKeepsTheSignOfZeroAndTiesToEven) {
  using T = TypeParam;
  EXPECT_EQ(math::round(T(2.5)), 2);
  EXPECT_EQ(math::round(T(-3.5)), -4);
  EXPECT_EQ(math::floor(T(-0.25)), -1);
  for (const T zero : {math::round(T(-0.5)), math::ceil(T(-0.25)), math::trunc(T(-0.75)), math::floor(T(-0.0))}) {
    EXPECT_EQ(to_bits(zero), to_bits(T(-0.0)));
  }
}

}  // namespace
