// The few vector operations that the compiler cannot be trusted to find by itself.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#include "isobit/tensor.hpp"
#include "math/element.hpp"

/// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define ISOBIT_UNROLL _Pragma("GCC unroll 16")
/// For the loops around those: in longer straight code, g++ starts to move the vectors between registers.
#define ISOBIT_ROLLED _Pragma("GCC unroll 1")

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

using math::i64;

// kAccumulators is the number of registers that a product's sums may take.
#ifdef __AVX512F__
constexpr int kLanes = 16, kVectorsPerPanel = 4, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectorsPerPanel = 2, kAccumulators = 12;
#elif defined(__ARM_NEON)
constexpr int kLanes = 4, kVectorsPerPanel = 4, kAccumulators = 20;
#else
constexpr int kLanes = 4, kVectorsPerPanel = 2, kAccumulators = 4;
#endif

using Vector __attribute__((vector_size(4 * kLanes))) = float;
using IntVector __attribute__((vector_size(4 * kLanes))) = int;

ISOBIT_FN Vector splat(float x) { return x - Vector{}; }
// Copies, since clang does not always honour a lowered alignment on an alias.
ISOBIT_FN Vector load(const float* memory) {
  Vector x;
  __builtin_memcpy(&x, memory, sizeof x);
  return x;
}
ISOBIT_FN void store(float* memory, Vector x) { __builtin_memcpy(memory, &x, sizeof x); }

// Part(count) reads or writes the first `count` lanes, from 0 to kLanes, and touches no other memory.
// evens(a, b) and odds(a, b) are every other lane of a, and then of b.
#ifdef __AVX512F__

class Part {
 public:
  explicit Part(i64 count) : mask_(static_cast<__mmask16>((1U << count) - 1)) {}
  [[nodiscard]] Vector load(const float* memory, Vector rest = Vector{}) const {
    return _mm512_mask_loadu_ps(rest, mask_, memory);
  }
  void store(float* memory, Vector x) const { _mm512_mask_storeu_ps(memory, mask_, x); }

 private:
  __mmask16 mask_;
};

ISOBIT_FN Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
ISOBIT_FN Vector evens(Vector a, Vector b) {
  return _mm512_permutex2var_ps(a, _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0), b);
}
ISOBIT_FN Vector odds(Vector a, Vector b) {
  return _mm512_permutex2var_ps(a, _mm512_set_epi32(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1), b);
}

#elif defined(__AVX2__)

class Part {
 public:
  explicit Part(i64 count) : count_(static_cast<int>(count)) {}
  [[nodiscard]] Vector load(const float* memory, Vector rest = Vector{}) const {
    if (count_ == kLanes) return cpu::load(memory);
    return _mm256_blendv_ps(rest, _mm256_maskload_ps(memory, mask()), _mm256_castsi256_ps(mask()));
  }
  void store(float* memory, Vector x) const {
    count_ == kLanes ? cpu::store(memory, x) : _mm256_maskstore_ps(memory, mask(), x);
  }

 private:
  [[nodiscard]] __m256i mask() const {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count_), _mm256_set_epi32(7, 6, 5, 4, 3, 2, 1, 0));
  }
  int count_;
};

ISOBIT_FN Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
ISOBIT_FN Vector swap_middle_quarters(Vector x) {
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(x), 0xd8));
}
ISOBIT_FN Vector evens(Vector a, Vector b) { return swap_middle_quarters(_mm256_shuffle_ps(a, b, 0x88)); }
ISOBIT_FN Vector odds(Vector a, Vector b) { return swap_middle_quarters(_mm256_shuffle_ps(a, b, 0xdd)); }

#else

class Part {
 public:
  explicit Part(i64 count) : count_(count) {}
  [[nodiscard]] Vector load(const float* memory, Vector rest = Vector{}) const {
    if (count_ == kLanes) return cpu::load(memory);
    return Vector{count_ > 0 ? memory[0] : rest[0], count_ > 1 ? memory[1] : rest[1], count_ > 2 ? memory[2] : rest[2],
                  rest[3]};
  }
  void store(float* memory, Vector x) const {
    if (count_ == kLanes) return cpu::store(memory, x);
    if (count_ > 0) memory[0] = x[0];
    if (count_ > 1) memory[1] = x[1];
    if (count_ > 2) memory[2] = x[2];
  }

 private:
  i64 count_;
};

ISOBIT_FN Vector multiply_add(Vector a, Vector b, Vector c) {
#ifdef __ARM_NEON
  return vfmaq_f32(c, a, b);
#else
  return Vector{math::fma(a[0], b[0], c[0]), math::fma(a[1], b[1], c[1]), math::fma(a[2], b[2], c[2]),
                math::fma(a[3], b[3], c[3])};
#endif
}
ISOBIT_FN Vector evens(Vector a, Vector b) { return Vector{a[0], a[2], b[0], b[2]}; }
ISOBIT_FN Vector odds(Vector a, Vector b) { return Vector{a[1], a[3], b[1], b[3]}; }

#endif

/// sum = multiply_add(a, b, sum), in its own register: g++ would rotate sums through others.
ISOBIT_FN void accumulate(Vector& sum, Vector a, Vector b) {
#ifdef __AVX2__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

/// The same with one number for `a`, which AVX-512 spreads within the instruction.
ISOBIT_FN void accumulate(Vector& sum, const float& a, Vector b) {
#ifdef __AVX512F__
  asm("vfmadd231ps %1%{1to16%}, %2, %0" : "+v"(sum) : "m"(a), "v"(b));
#else
  accumulate(sum, splat(a), b);
#endif
}

/// The lanes of the vector at `first` that lie below `end`.
ISOBIT_FN Part part_between(i64 first, i64 end) {
  return Part(end - first >= kLanes ? kLanes : end > first ? end - first : 0);
}

ISOBIT_FN IntVector lane_numbers() {
  IntVector lanes{};
  ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

/// Whether a comparison holds in some lane.
ISOBIT_FN bool any(IntVector holds) {
#ifdef __AVX512F__
  return _mm512_movepi32_mask(__m512i(holds)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vector(holds)) != 0;
#else
  return (holds[0] | holds[1] | holds[2] | holds[3]) != 0;
#endif
}

/// Lane i is lane picks[i] of x.
ISOBIT_FN Vector shuffled(Vector x, IntVector picks) {
#ifdef __AVX512F__
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(picks), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, __m256i(picks));
#else
  return Vector{x[picks[0]], x[picks[1]], x[picks[2]], x[picks[3]]};
#endif
}

/// As Part, for the lanes in which a comparison holds.
class Lanes {
 public:
#ifdef __AVX512F__
  explicit Lanes(IntVector chosen) : mask_(_mm512_movepi32_mask(__m512i(chosen))) {}
  [[nodiscard]] Vector load(const float* memory, Vector rest) const {
    return _mm512_mask_loadu_ps(rest, mask_, memory);
  }

 private:
  __mmask16 mask_;
#else
  explicit Lanes(IntVector chosen) : mask_(chosen) {}
  [[nodiscard]] Vector load(const float* memory, Vector rest) const {
#ifdef __AVX2__
    return _mm256_blendv_ps(rest, _mm256_maskload_ps(memory, __m256i(mask_)), Vector(mask_));
#else
    for (int i = 0; i < kLanes; ++i) {
      if (mask_[i] != 0) rest[i] = memory[i];
    }
    return rest;
#endif
  }

 private:
  IntVector mask_;
#endif
};

/// Elements `first`, `first + 1`, … of `memory`. Those outside [begin, end) are not touched, and give `rest`.
ISOBIT_FN Vector load_within(const float* memory, int first, int begin, int end, Vector rest) {
  if (first >= begin && first + kLanes <= end) return load(memory + first);
  return Lanes((lane_numbers() >= begin - first) & (lane_numbers() < end - first)).load(memory + first, rest);
}

/// Calls `select` with a value of the compute type that `dtype` is.
template <class Select>
auto with_compute_type(DType dtype, Select select) {
  if (dtype == DType::f32) return select(float{});
  if (dtype == DType::f64) return select(double{});
  return dtype == DType::u64 ? select(math::u64{}) : select(i64{});
}

// As math::min and math::max.
#ifdef __AVX512F__
template <int kSelector>
ISOBIT_FN Vector range_or_nan(Vector a, Vector b) {
  return _mm512_mask_range_ps(splat(__builtin_nanf("")), _mm512_cmp_ps_mask(a, b, _CMP_ORD_Q), a, b, kSelector);
}
ISOBIT_FN Vector minimum(Vector a, Vector b) { return range_or_nan<4>(a, b); }
ISOBIT_FN Vector maximum(Vector a, Vector b) { return range_or_nan<5>(a, b); }
#else
ISOBIT_FN Vector minimum(Vector a, Vector b) { return Vector(IntVector(a < b ? a : b) | IntVector(b < a ? b : a)); }
ISOBIT_FN Vector maximum(Vector a, Vector b) { return -minimum(-a, -b); }
#endif
/// maximum(x, +0)
ISOBIT_FN Vector rectified(Vector x) { return x <= 0 ? Vector{} : x; }

}  // namespace
}  // namespace isobit::cpu
