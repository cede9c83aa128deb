// The 8-bit storage types of quantised tensors. Like the 16-bit floats, they are computed in float32.
// Conversion to them rounds to nearest, ties to even, and saturates.
#pragma once

#include "math/half.hpp"

namespace isobit::math {

// Adding it leaves a small number's nearest integer in the lowest bits.
constexpr float integer_shifter = 0x1.8p23f;

// Whole numbers from kLowest to kLowest + 255. NaN gives 0, and there is no -0.
template <class StoredType, int kLowest>
struct QuantisedInteger {
  using Stored = StoredType;
  using Value = float;

  ISOBIT_FN Value decode(Stored x) { return float(x); }
  ISOBIT_FN Stored encode(Value x) { return Stored(to_bits(saturated(x) + integer_shifter)); }
  ISOBIT_FN Value from(float x) { return (saturated(x) + integer_shifter) - integer_shifter; }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return from(to_float_odd(x));
  }

#if ISOBIT_GPU_ARCH
  // One byte of a word. The GPU's own conversion runs at a quarter of this rate.
  ISOBIT_FN Value decode(u32 word, int byte) {
    const u32 above_lowest = kLowest == 0 ? word : word ^ 0x80808080U;
    return float_from_bits(__byte_perm(above_lowest, 0x4b000000U, 0x7650 + byte)) - (0x1p23f - kLowest);
  }
  ISOBIT_FN u32 encode(Value a, Value b, Value c, Value d) { return pack(a, b, pack(c, d, 0)); }
#endif

 private:
#if ISOBIT_GPU_ARCH
  ISOBIT_FN u32 pack(float low, float high, u32 above) {
    u32 word;
    const i32 first = __float2int_rn(low), second = __float2int_rn(high);
    if constexpr (kLowest == 0) {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(second), "r"(first), "r"(above));
    } else {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(second), "r"(first), "r"(above));
    }
    return word;
  }
#endif

  ISOBIT_FN float saturated(float x) {
    constexpr float lowest = kLowest, highest = kLowest + 255;
    if (kLowest != 0) x = is_nan(x) ? 0.0f : x;
#if ISOBIT_GPU_ARCH
    return fminf(fmaxf(x, lowest), highest);
#else
    x = x > lowest ? x : lowest;
    return x < highest ? x : highest;
#endif
  }
};

using QInt8 = QuantisedInteger<i8, -128>;
using QUInt8 = QuantisedInteger<u8, 0>;

// E4M3: four bits of exponent and three of fraction. It reaches 448, and has a NaN but no infinity.
struct Float8 {
  using Stored = u8;
  using Value = float;

  ISOBIT_FN Value decode(Stored x) {
    const i32 magnitude = x & 0x7f;
    const u32 normal = magnitude == 0x7f ? 0x7fc00000 : (u32(magnitude) << 20) + ((127 - 7) << 23);
    const u32 subnormal = to_bits(float(magnitude) * 0x1p-9f);
    return float_from_bits((magnitude < 8 ? subnormal : normal) | (u32(x & 0x80) << 24));
  }
  ISOBIT_FN Stored encode(Value x) {
    const float magnitude = detail::at_most(abs(x), 448.0f);
    // As in float_to_f16.
    const float shifter = float_from_bits((to_bits(detail::at_least(magnitude, 0x1p-6f)) & 0x7f800000) + (20 << 23));
    const u32 steps = to_bits(magnitude + shifter) - to_bits(shifter);
    const u32 exponent_field = (to_bits(shifter) - to_bits(0x1p14f)) >> 20;
    return u8(is_nan(x) ? 0x7f : (to_bits(x) >> 24 & 0x80) | (exponent_field + steps));
  }
  ISOBIT_FN Value from(float x) { return decode(encode(x)); }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return from(to_float_odd(x));
  }

#if ISOBIT_GPU_ARCH
  ISOBIT_FN Value decode(u32 word, int byte) { return decode(u8(word >> 8 * byte)); }
  ISOBIT_FN u32 encode(Value a, Value b, Value c, Value d) { return pack(a, b) | u32(pack(c, d)) << 16; }

 private:
  ISOBIT_FN u16 pack(float low, float high) {
#if ISOBIT_GPU_ARCH >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode(low) | encode(high) << 8;
#endif
  }
#endif
};

// To ten bits of fraction, as a TF32 product takes its operands.
ISOBIT_FN float round_to_tf32(float x) {
  const u32 bits = to_bits(x);
  return float_from_bits(is_nan(x) ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000);
}

}  // namespace isobit::math
