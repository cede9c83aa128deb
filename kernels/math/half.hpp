// Conversions to and from float16 and bfloat16: to nearest, ties to even, subnormals kept.
// Every NaN narrows to 0x7fff, as the GPU's instructions have it.
#pragma once

#include "math/ieee.hpp"

namespace isobit::math {

#if ISOBIT_GPU_ARCH

ISOBIT_FN float f16_to_float(u16 bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

ISOBIT_FN u16 float_to_f16(float x) {
  u16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(x));
  return result;
}

ISOBIT_FN float round_to_f16(float x) { return f16_to_float(float_to_f16(x)); }

#else

namespace detail {

// The power of two whose last place, as a float, is float16's spacing at `magnitude`. Adding it does the rounding.
ISOBIT_FN float f16_shifter(float magnitude) {
  return float_from_bits((to_bits(at_least(magnitude, 0x1p-14f)) & 0x7f800000) + (13 << 23));
}

constexpr float f16_overflow = 65520.0f;  // Halfway from the largest float16 to 2^16.

}  // namespace detail

ISOBIT_FN float f16_to_float(u16 bits) {
  const i32 magnitude = bits & 0x7fff;
  const u32 exponent_offset = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const u32 normal = (u32(magnitude) << 13) + (exponent_offset << 23);
  const u32 subnormal = to_bits(float(magnitude) * 0x1p-24f);
  return float_from_bits((magnitude < 0x400 ? subnormal : normal) | (u32(bits & 0x8000) << 16));
}

ISOBIT_FN u16 float_to_f16(float x) {
  const float magnitude = detail::at_most(abs(x), detail::f16_overflow);
  const float shifter = detail::f16_shifter(magnitude);
  // The leading 1 of a normal number is counted among the steps, and carries into the exponent field.
  const u32 steps = to_bits(magnitude + shifter) - to_bits(shifter);
  const u32 exponent_field = (to_bits(shifter) - to_bits(0x1p-1f)) >> 13;
  const u32 sign = (to_bits(x) >> 16) & 0x8000;
  return u16(is_nan(x) ? 0x7fff : sign | (exponent_field + steps));
}

ISOBIT_FN float round_to_f16(float x) {
  const float magnitude = abs(x);
  const float shifter = detail::f16_shifter(magnitude);
  const float rounded = (magnitude + shifter) - shifter;
  return detail::copy_sign(magnitude >= detail::f16_overflow ? float_from_bits(0x7f800000) : rounded, x);
}

#endif

ISOBIT_FN float bf16_to_float(u16 bits) { return float_from_bits(u32(bits) << 16); }

#if ISOBIT_GPU_ARCH >= 800

ISOBIT_FN u32 pack_f16(float low, float high) {
  u32 result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

ISOBIT_FN u32 pack_bf16(float low, float high) {
  u32 result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

ISOBIT_FN u16 float_to_bf16(float x) { return u16(pack_bf16(x, 0.0f)); }
ISOBIT_FN float round_to_bf16(float x) { return float_from_bits(pack_bf16(0.0f, x)); }

#else

ISOBIT_FN float round_to_bf16(float x) {
  const u32 bits = to_bits(x);
  const u32 rounded = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
  return float_from_bits(is_nan(x) ? 0x7fff0000 : rounded);
}

ISOBIT_FN u16 float_to_bf16(float x) { return u16(to_bits(round_to_bf16(x)) >> 16); }
ISOBIT_FN u32 pack_f16(float low, float high) { return float_to_f16(low) | (u32(float_to_f16(high)) << 16); }
ISOBIT_FN u32 pack_bf16(float low, float high) { return float_to_bf16(low) | to_bits(round_to_bf16(high)); }

#endif

// Rounds to odd: truncates, and sets the last bit if anything was lost. Rounding that float to 16 bits gives what
// rounding x directly would.
ISOBIT_FN float to_float_odd(double x) {
  const float nearest = float(x);
  const bool too_large = abs(double(nearest)) > abs(x);
  const bool too_small = abs(double(nearest)) < abs(x);
  return float_from_bits((to_bits(nearest) - u32(too_large)) | u32(too_large) | u32(too_small));
}

ISOBIT_FN float to_float_odd(u64 x) {
  // Folds the bits that a double cannot hold into the lowest one that it can.
  constexpr u64 excess = 0x7ff;
  const u64 folded = (x | ((x & excess) + excess)) & ~excess;
  return to_float_odd(double((x >> 53) != 0 ? folded : x));
}

ISOBIT_FN float to_float_odd(i64 x) {
  const float magnitude = to_float_odd(x < 0 ? 0 - u64(x) : u64(x));
  return x < 0 ? -magnitude : magnitude;
}

}  // namespace isobit::math
