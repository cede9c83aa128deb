// A warpgroup's tensor-core instructions, on Hopper.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// Describes a tile in shared memory whose rows have kRowBytes (32, 64 or 128), swizzled as TMA writes them.
// Adding n to it moves the tile by 16 n bytes. A right operand whose rows are terms may go on in further panels.
template <int kRowBytes>
ISOBIT_INLINE u64 describe_tile(u32 address, u32 panel_bytes = 16) {
  constexpr u64 kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  constexpr u64 kEightRows = 8 * kRowBytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | u64(panel_bytes / 16) << 16 | (address & 0x3ffff) >> 4;
}

ISOBIT_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ISOBIT_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
ISOBIT_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading accumulators before this point.
template <int kCount>
ISOBIT_INLINE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
ISOBIT_INLINE void pin(int (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

ISOBIT_INLINE void pin(Array<u32, 4>& operand) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm volatile("" : "+r"(operand[i])::"memory");
}

// clang-format off
#define ISOBIT_TEXT_4 "%0, %1, %2, %3"
#define ISOBIT_TEXT_8 ISOBIT_TEXT_4 ", %4, %5, %6, %7"
#define ISOBIT_TEXT_16 ISOBIT_TEXT_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ISOBIT_TEXT_32 ISOBIT_TEXT_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ISOBIT_TEXT_48 ISOBIT_TEXT_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define ISOBIT_TEXT_64 ISOBIT_TEXT_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ISOBIT_TEXT_80 ISOBIT_TEXT_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define ISOBIT_TEXT_96 ISOBIT_TEXT_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ISOBIT_TEXT_112 ISOBIT_TEXT_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define ISOBIT_TEXT_128 ISOBIT_TEXT_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ISOBIT_EIGHT(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define ISOBIT_SUMS_4(c) c(d[0]), c(d[1]), c(d[2]), c(d[3])
#define ISOBIT_SUMS_8(c) ISOBIT_EIGHT(c, 0)
#define ISOBIT_SUMS_16(c) ISOBIT_EIGHT(c, 0), ISOBIT_EIGHT(c, 8)
#define ISOBIT_SUMS_32(c) ISOBIT_SUMS_16(c), ISOBIT_EIGHT(c, 16), ISOBIT_EIGHT(c, 24)
#define ISOBIT_SUMS_48(c) ISOBIT_SUMS_32(c), ISOBIT_EIGHT(c, 32), ISOBIT_EIGHT(c, 40)
#define ISOBIT_SUMS_64(c) ISOBIT_SUMS_48(c), ISOBIT_EIGHT(c, 48), ISOBIT_EIGHT(c, 56)
#define ISOBIT_SUMS_80(c) ISOBIT_SUMS_64(c), ISOBIT_EIGHT(c, 64), ISOBIT_EIGHT(c, 72)
#define ISOBIT_SUMS_96(c) ISOBIT_SUMS_80(c), ISOBIT_EIGHT(c, 80), ISOBIT_EIGHT(c, 88)
#define ISOBIT_SUMS_112(c) ISOBIT_SUMS_96(c), ISOBIT_EIGHT(c, 96), ISOBIT_EIGHT(c, 104)
#define ISOBIT_SUMS_128(c) ISOBIT_SUMS_112(c), ISOBIT_EIGHT(c, 112), ISOBIT_EIGHT(c, 120)

// d[64×n] = a[64×k] b[n×k]ᵀ, plus d if `accumulate`. k terms take 32 bytes.
#define ISOBIT_DEFINE_WGMMA(Element, Sum, c, types, options, n, count, a_at, b_at, flag_at)               \
  ISOBIT_INLINE void multiply_tiles(Element, Sum (&d)[count], u64 a, u64 b, bool accumulate) {            \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #flag_at ", 0;\n"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #n types                                             \
                 " {" ISOBIT_TEXT_##count "}, %" #a_at ", %" #b_at ", p" options ";\n}"                   \
                 : ISOBIT_SUMS_##count(c) : "l"(a), "l"(b), "r"(int(accumulate)));                        \
  }
#define ISOBIT_DEFINE_WGMMA_TYPES(...)                                                   \
  ISOBIT_DEFINE_WGMMA(F16, float, "+f", "k16.f32.f16.f16", ", 1, 1, 0, 0", __VA_ARGS__)    \
  ISOBIT_DEFINE_WGMMA(BF16, float, "+f", "k16.f32.bf16.bf16", ", 1, 1, 0, 0", __VA_ARGS__) \
  ISOBIT_DEFINE_WGMMA(F32, float, "+f", "k8.f32.tf32.tf32", ", 1, 1", __VA_ARGS__)         \
  ISOBIT_DEFINE_WGMMA(Float8, float, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__)     \
  ISOBIT_DEFINE_WGMMA(QInt8, int, "+r", "k32.s32.s8.s8", "", __VA_ARGS__)                  \
  ISOBIT_DEFINE_WGMMA(QUInt8, int, "+r", "k32.s32.u8.s8", "", __VA_ARGS__)

// The same, where each warp holds 16 rows of a as mma.sync would. With kByTerms, b is [16×n] instead.
#define ISOBIT_DEFINE_WGMMA_HELD(Element, type, n, count, a_at, b_at, flag_at, order_at)                      \
  template <bool kByTerms>                                                                                    \
  ISOBIT_INLINE void multiply_held(Element, float (&d)[count], const Array<u32, 4>& a, u64 b, bool accumulate) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #flag_at ", 0;\n"                                       \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                              \
                 " {" ISOBIT_TEXT_##count "}, {" a_at "}, %" #b_at ", p, 1, 1, %" #order_at ";\n}"            \
                 : ISOBIT_SUMS_##count("+f")                                                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(kByTerms))); \
  }
#define ISOBIT_DEFINE_WGMMA_HELD_TYPES(...) \
  ISOBIT_DEFINE_WGMMA_HELD(F16, "f16", __VA_ARGS__) ISOBIT_DEFINE_WGMMA_HELD(BF16, "bf16", __VA_ARGS__)

// A kernel names the widths n that it uses, since threads take turns at parsing.
#ifdef ISOBIT_WGMMA_8
ISOBIT_DEFINE_WGMMA_TYPES(8, 4, 4, 5, 6)
#endif
#ifdef ISOBIT_WGMMA_16
ISOBIT_DEFINE_WGMMA_TYPES(16, 8, 8, 9, 10)
#endif
#ifdef ISOBIT_WGMMA_32
ISOBIT_DEFINE_WGMMA_TYPES(32, 16, 16, 17, 18)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(32, 16, "%16, %17, %18, %19", 20, 21, 22)
#endif
#ifdef ISOBIT_WGMMA_64
ISOBIT_DEFINE_WGMMA_TYPES(64, 32, 32, 33, 34)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(64, 32, "%32, %33, %34, %35", 36, 37, 38)
#endif
#ifdef ISOBIT_WGMMA_96
ISOBIT_DEFINE_WGMMA_TYPES(96, 48, 48, 49, 50)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(96, 48, "%48, %49, %50, %51", 52, 53, 54)
#endif
#ifdef ISOBIT_WGMMA_128
ISOBIT_DEFINE_WGMMA_TYPES(128, 64, 64, 65, 66)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(128, 64, "%64, %65, %66, %67", 68, 69, 70)
#endif
#ifdef ISOBIT_WGMMA_160
ISOBIT_DEFINE_WGMMA_TYPES(160, 80, 80, 81, 82)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(160, 80, "%80, %81, %82, %83", 84, 85, 86)
#endif
#ifdef ISOBIT_WGMMA_192
ISOBIT_DEFINE_WGMMA_TYPES(192, 96, 96, 97, 98)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(192, 96, "%96, %97, %98, %99", 100, 101, 102)
#endif
#ifdef ISOBIT_WGMMA_224
ISOBIT_DEFINE_WGMMA_TYPES(224, 112, 112, 113, 114)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(224, 112, "%112, %113, %114, %115", 116, 117, 118)
#endif
#ifdef ISOBIT_WGMMA_256
ISOBIT_DEFINE_WGMMA_TYPES(256, 128, 128, 129, 130)
ISOBIT_DEFINE_WGMMA_HELD_TYPES(256, 128, "%128, %129, %130, %131", 132, 133, 134)
#endif
// clang-format on

}  // namespace isobit
