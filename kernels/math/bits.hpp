// Integer types, bit casts, and the macros that let one source serve the host compilers and NVRTC.
//
// Nothing in math/ includes a system header. Every function has internal linkage, so translation units built for
// different instruction sets never share a copy.
#pragma once

#ifdef __CUDACC_RTC__
#define ISOBIT_FN static __device__ __forceinline__
#define ISOBIT_TABLE static __device__ const
#define ISOBIT_GPU_ARCH __CUDA_ARCH__
#else
#define ISOBIT_FN static inline __attribute__((always_inline))
#define ISOBIT_TABLE static constexpr
#define ISOBIT_GPU_ARCH 0
#endif

#ifdef __FAST_MATH__
#error "isobit's maths needs IEEE arithmetic: build without -ffast-math"
#endif

namespace isobit::math {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#if ISOBIT_GPU_ARCH
ISOBIT_FN u32 to_bits(float x) { return __float_as_uint(x); }
ISOBIT_FN u64 to_bits(double x) { return u64(__double_as_longlong(x)); }
ISOBIT_FN float float_from_bits(u32 bits) { return __uint_as_float(bits); }
ISOBIT_FN double double_from_bits(u64 bits) { return __longlong_as_double(i64(bits)); }
#else
ISOBIT_FN u32 to_bits(float x) { return __builtin_bit_cast(u32, x); }
ISOBIT_FN u64 to_bits(double x) { return __builtin_bit_cast(u64, x); }
ISOBIT_FN float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
ISOBIT_FN double double_from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }
#endif

}  // namespace isobit::math
