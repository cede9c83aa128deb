// Functions whose forms in the maths library have branches, arranged so that loops over them vectorise. A test holds
// them to the library's bits.
#pragma once

#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

// Each has a quick `usual` form, for the operands that are `is_usual`, and the library's `any`.

template <class T, math::u32 kQuarterTurns>
struct Sinusoid {
  ISOBIT_FN bool is_usual(T x) { return math::abs(double{x}) < 0x1p30; }
  ISOBIT_FN T any(T x) { return kQuarterTurns == 0 ? math::sin(x) : math::cos(x); }
  ISOBIT_FN T usual(T x) {
    using namespace math::detail;
    const Angle angle = reduce_small_angle(math::abs(double{x}));
    const auto quadrant = math::u64{angle.quadrant + kQuarterTurns};
    const double high = angle.rest.high, low = angle.rest.low, square = high * high;
    const double sine = high + math::fma(high * square, sin_series(square), low);
    const double cosine = 1 + math::fma(square, math::fma(square, cos_series(square), -0.5), -high * low);
    const double magnitude = (quadrant & 1U) != 0 ? cosine : sine;
    const auto result = static_cast<T>(math::double_from_bits(math::to_bits(magnitude) ^ (quadrant >> 1U << 63U)));
    return kQuarterTurns == 0 ? copy_sign(T{1}, x) * result : result;
  }
};

struct Power {
  ISOBIT_FN bool is_usual(float x, float y) {
    return (math::abs(x) < __builtin_inff()) & (math::abs(y) < __builtin_inff()) & (y != 0);
  }
  ISOBIT_FN float any(float x, float y) { return math::pow(x, y); }
  ISOBIT_FN float usual(float x, float y) {
    // That of 0 and 1 comes out right too.
    const float magnitude = math::detail::positive_pow(math::abs(x), y);
    const bool is_whole = math::trunc(y) == y;
    const float result = is_whole & (math::trunc(y / 2) != y / 2) ? math::detail::copy_sign(magnitude, x) : magnitude;
    return (x < 0) & !is_whole ? math::detail::not_a_number<float>() : result;
  }
};

/// Processors divide vectors of floats but not of integers. A float64 quotient of 32-bit integers truncates exactly.
template <bool kRemainder>
struct Division {
  ISOBIT_FN bool is_usual(i64 a, i64 b) {
    return (math::u64(a) + 0x7fffffff < 0xffffffff) & (math::u64(b) + 0x7fffffff < 0xffffffff) & (b != 0);
  }
  ISOBIT_FN i64 any(i64 a, i64 b) { return kRemainder ? math::rem(a, b) : math::div(a, b); }
  ISOBIT_FN i64 usual(i64 a, i64 b) {
    const auto dividend = static_cast<int>(a), divisor = static_cast<int>(b);
    const auto quotient = static_cast<int>(static_cast<double>(dividend) / static_cast<double>(divisor));
    return kRemainder ? dividend - quotient * divisor : quotient;
  }
};

}  // namespace
}  // namespace isobit::cpu
