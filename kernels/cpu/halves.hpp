// Vectors of 16-bit floats and of bools, with the maths library's values. g++ does not find the processor's conversions
// by itself.
#pragma once

#include <type_traits>

#include "cpu/codes.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

#ifdef __AVX512F__

// The masked forms, because g++ 12 warns of the undefined operand in the plain ones.
using Halves = __m256i;
ISOBIT_FN Vector from_f16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, x); }
ISOBIT_FN Vector from_bf16(Halves x) { return Vector(IntVector(_mm512_maskz_cvtepu16_epi32(0xffff, x)) << 16); }
ISOBIT_FN Halves nearest_f16(Vector x) { return _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(__AVX2__)

using Halves = __m128i;
ISOBIT_FN Vector from_f16(Halves x) { return _mm256_cvtph_ps(x); }
ISOBIT_FN Vector from_bf16(Halves x) { return Vector(IntVector(_mm256_cvtepu16_epi32(x)) << 16); }
ISOBIT_FN Halves nearest_f16(Vector x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#else

using Halves __attribute__((vector_size(2 * kLanes))) = math::u16;
ISOBIT_FN Vector from_f16(Halves x) {
  return Vector{math::f16_to_float(x[0]), math::f16_to_float(x[1]), math::f16_to_float(x[2]), math::f16_to_float(x[3])};
}
ISOBIT_FN Vector from_bf16(Halves x) { return Vector(__builtin_convertvector(x, IntVector) << 16); }
ISOBIT_FN Halves nearest_f16(Vector x) {
  return Halves{math::float_to_f16(x[0]), math::float_to_f16(x[1]), math::float_to_f16(x[2]), math::float_to_f16(x[3])};
}

#endif

/// As math::float_to_f16, which has one NaN.
ISOBIT_FN Halves to_f16(Vector x) { return nearest_f16(x == x ? x : Vector(IntVector{} + 0x7fffffff)); }

/// As math::round_to_bf16.
ISOBIT_FN Vector rounded_to_bf16(Vector x) {
  using Bits __attribute__((vector_size(4 * kLanes))) = math::u32;
  const Bits rounded = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) & 0xffff0000;
  return Vector(x == x ? rounded : Bits{} + 0x7fff0000);
}

/// A vector of bools, as 0 and 1.
ISOBIT_FN Vector load_flags(const math::u8* memory) {
#ifdef __AVX512F__
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(memory));
  return _mm512_maskz_mov_ps(_mm_test_epi8_mask(bytes, bytes), splat(1));
#elif defined(__AVX2__)
  return IntVector(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(memory)))) != 0 ? splat(1)
                                                                                                         : Vector{};
#else
  return IntVector{memory[0], memory[1], memory[2], memory[3]} != 0 ? splat(1) : Vector{};
#endif
}

/// A vector of float32, float16, bfloat16, bool or quantised integers.
template <class Element>
ISOBIT_FN Vector load_as(const typename Element::Stored* memory) {
  if constexpr (std::is_same_v<Element, math::F32>) {
    return load(memory);
  } else if constexpr (std::is_same_v<Element, math::Bool>) {
    return load_flags(memory);
  } else if constexpr (kIsCode<Element>) {
    return load_codes<Element>(memory);
  } else {
    Halves x;
    __builtin_memcpy(&x, memory, sizeof x);
    return std::is_same_v<Element, math::F16> ? from_f16(x) : from_bf16(x);
  }
}

}  // namespace
}  // namespace isobit::cpu
