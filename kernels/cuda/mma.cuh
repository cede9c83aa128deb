// A warp's tensor-core instructions: from sm_75 for integers, and from sm_80 for floats.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

// Four 8×8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the rows of matrix i.
ISOBIT_INLINE Array<u32, 4> load_matrices(const u16* row) {
  Array<u32, 4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
  return m;
}

ISOBIT_INLINE Array<u32, 4> load_matrices_transposed(const u16* row) {
  Array<u32, 4> m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// sums[16×8] += a[16×16] b[16×8]
#define ISOBIT_DEFINE_MMA(Element, type)                                                            \
  ISOBIT_INLINE void multiply_block(Element, float* sums, const Array<u32, 4>& a, u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                      \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                            \
  }
ISOBIT_DEFINE_MMA(F16, "f16")
ISOBIT_DEFINE_MMA(BF16, "bf16")
#undef ISOBIT_DEFINE_MMA

// The other types fill the same registers with the same 32 bytes of each row.
ISOBIT_INLINE void multiply_block(F32, float* sums, const Array<u32, 4>& a, u32 b0, u32 b1) {
  const auto rounded = [](u32 bits) { return to_bits(round_to_tf32(float_from_bits(bits))); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rounded(a[0])), "r"(rounded(a[1])), "r"(rounded(a[2])), "r"(rounded(a[3])), "r"(rounded(b0)),
        "r"(rounded(b1)));
}

// sm_75 takes a quarter of a block at a time.
template <class Element>
struct InQuarters {};

// clang-format off
#define ISOBIT_DEFINE_INTEGER_MMA(Element, type)                                                              \
  ISOBIT_INLINE void multiply_block(Element, int* sums, const Array<u32, 4>& a, u32 b0, u32 b1) {             \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type                                                         \
        ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                      \
  }                                                                                                           \
  ISOBIT_INLINE void multiply_block(InQuarters<Element>, int* sums, const Array<u32, 4>& a, u32 b0, u32 b1) { \
    _Pragma("unroll") for (int i = 0; i < 4; ++i) {                                                           \
      asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"              \
          : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i < 2 ? b0 : b1));              \
    }                                                                                                         \
  }
// clang-format on
ISOBIT_DEFINE_INTEGER_MMA(QInt8, "s8")
ISOBIT_DEFINE_INTEGER_MMA(QUInt8, "u8")
#undef ISOBIT_DEFINE_INTEGER_MMA

// The 16×16 block at `corner`, whose rows are kPitch apart, as the left operand.
template <int kPitch>
ISOBIT_INLINE Array<u32, 4> load_left(const u16* corner) {
  return load_matrices(corner + threadIdx.x % 16 * kPitch + threadIdx.x % 32 / 16 * 8);
}

// The same as two right operands, if each row holds one column of the result.
template <int kPitch>
ISOBIT_INLINE Array<u32, 4> load_right(const u16* corner) {
  return load_matrices(corner + (threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8) * kPitch + threadIdx.x % 16 / 8 * 8);
}

// The same, if each row holds one term of the sum.
template <int kPitch>
ISOBIT_INLINE Array<u32, 4> load_right_by_terms(const u16* corner) {
  return load_matrices_transposed(corner + threadIdx.x % 16 * kPitch + threadIdx.x % 32 / 16 * 8);
}

}  // namespace isobit
