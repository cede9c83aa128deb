// The floating-point operations that IEEE 754 defines to the bit. Everything else in math/ is built from these.
//
// The caller provides round-to-nearest with subnormals kept, and a compiler that contracts nothing into an FMA.
#pragma once

#include "math/bits.hpp"

#if ISOBIT_GPU_ARCH
#define ISOBIT_BUILTIN(name) ::name
#else
#define ISOBIT_BUILTIN(name) __builtin_##name
#endif

namespace isobit::math {

ISOBIT_FN float neg(float x) { return -x; }
ISOBIT_FN float abs(float x) { return ISOBIT_BUILTIN(fabsf)(x); }
ISOBIT_FN float add(float a, float b) { return a + b; }
ISOBIT_FN float sub(float a, float b) { return a - b; }
ISOBIT_FN float mul(float a, float b) { return a * b; }
ISOBIT_FN float div(float a, float b) { return a / b; }
ISOBIT_FN float fma(float a, float b, float c) { return ISOBIT_BUILTIN(fmaf)(a, b, c); }
ISOBIT_FN float sqrt(float x) { return ISOBIT_BUILTIN(sqrtf)(x); }
ISOBIT_FN float floor(float x) { return ISOBIT_BUILTIN(floorf)(x); }
ISOBIT_FN float ceil(float x) { return ISOBIT_BUILTIN(ceilf)(x); }
ISOBIT_FN float trunc(float x) { return ISOBIT_BUILTIN(truncf)(x); }
ISOBIT_FN float round(float x) { return ISOBIT_BUILTIN(rintf)(x); }  // Halves go to the even neighbour.
ISOBIT_FN bool equal(float a, float b) { return a == b; }
ISOBIT_FN bool less(float a, float b) { return a < b; }
ISOBIT_FN bool less_equal(float a, float b) { return a <= b; }
ISOBIT_FN bool is_nan(float x) { return x != x; }

ISOBIT_FN double neg(double x) { return -x; }
ISOBIT_FN double abs(double x) { return ISOBIT_BUILTIN(fabs)(x); }
ISOBIT_FN double add(double a, double b) { return a + b; }
ISOBIT_FN double sub(double a, double b) { return a - b; }
ISOBIT_FN double mul(double a, double b) { return a * b; }
ISOBIT_FN double div(double a, double b) { return a / b; }
ISOBIT_FN double fma(double a, double b, double c) { return ISOBIT_BUILTIN(fma)(a, b, c); }
ISOBIT_FN double sqrt(double x) { return ISOBIT_BUILTIN(sqrt)(x); }
ISOBIT_FN double floor(double x) { return ISOBIT_BUILTIN(floor)(x); }
ISOBIT_FN double ceil(double x) { return ISOBIT_BUILTIN(ceil)(x); }
ISOBIT_FN double trunc(double x) { return ISOBIT_BUILTIN(trunc)(x); }
ISOBIT_FN double round(double x) { return ISOBIT_BUILTIN(rint)(x); }  // Halves go to the even neighbour.
ISOBIT_FN bool equal(double a, double b) { return a == b; }
ISOBIT_FN bool less(double a, double b) { return a < b; }
ISOBIT_FN bool less_equal(double a, double b) { return a <= b; }
ISOBIT_FN bool is_nan(double x) { return x != x; }

// min and max propagate NaN and put -0 below +0, so they are commutative and associative.
// The two selections differ only for a NaN or for zeros of both signs, and then the OR keeps the NaN or the minus.
ISOBIT_FN double min(double a, double b) { return double_from_bits(to_bits(a < b ? a : b) | to_bits(b < a ? b : a)); }
ISOBIT_FN double max(double a, double b) { return -min(-a, -b); }

#if ISOBIT_GPU_ARCH >= 800
ISOBIT_FN float min(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
ISOBIT_FN float max(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
#else
ISOBIT_FN float min(float a, float b) { return float_from_bits(to_bits(a < b ? a : b) | to_bits(b < a ? b : a)); }
ISOBIT_FN float max(float a, float b) { return -min(-a, -b); }
#endif

namespace detail {

// A NaN's sign differs between machines: `sign` may be a NaN only where `magnitude` is one too.
ISOBIT_FN float copy_sign(float magnitude, float sign) { return ISOBIT_BUILTIN(copysignf)(magnitude, sign); }
ISOBIT_FN double copy_sign(double magnitude, double sign) { return ISOBIT_BUILTIN(copysign)(magnitude, sign); }

// max and min against a bound that is not NaN, which a CPU does in one instruction. A NaN in x passes through.
// A lower bound of zero must be -0 and an upper one +0, or the two forms would disagree.
template <class T>
ISOBIT_FN T at_least(T x, T bound) {
  if constexpr (ISOBIT_GPU_ARCH >= 800 && sizeof(T) == 4)
    return max(x, bound);
  else
    return x < bound ? bound : x;
}
template <class T>
ISOBIT_FN T at_most(T x, T bound) {
  if constexpr (ISOBIT_GPU_ARCH >= 800 && sizeof(T) == 4)
    return min(x, bound);
  else
    return x > bound ? bound : x;
}
template <class T>
ISOBIT_FN T clamp_magnitude(T x, T bound) {
  return at_most(at_least(x, -bound), bound);
}

}  // namespace detail
}  // namespace isobit::math

#undef ISOBIT_BUILTIN
