// Vectors of quantised integers, with the values of math::QInt8 and math::QUInt8.
#pragma once

#include <type_traits>

#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

template <class Element>
constexpr bool kIsCode = std::is_same_v<Element, math::QInt8> || std::is_same_v<Element, math::QUInt8>;

/// The lowest byte of each lane is its code.
template <class Element>
ISOBIT_FN Vector shifted_codes(Vector x) {
  constexpr float kLowest = std::is_signed_v<typename Element::Stored> ? -128 : 0;
  if (kLowest != 0) x = x == x ? x : Vector{};
#ifdef __AVX512F__
  x = _mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, x, splat(kLowest)), splat(kLowest + 255));
#elif defined(__AVX2__)
  x = _mm256_min_ps(_mm256_max_ps(x, splat(kLowest)), splat(kLowest + 255));
#else
  x = x > kLowest ? x : splat(kLowest);
  x = x < kLowest + 255 ? x : splat(kLowest + 255);
#endif
  return x + math::integer_shifter;
}

template <class Element>
ISOBIT_FN Vector rounded_to_codes(Vector x) {
  return shifted_codes<Element>(x) - math::integer_shifter;
}

template <class Element>
ISOBIT_FN Vector load_codes(const typename Element::Stored* memory) {
  [[maybe_unused]] constexpr bool kIsSigned = std::is_signed_v<typename Element::Stored>;
#ifdef __AVX512F__
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(memory));
  const auto codes =
      IntVector(kIsSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes) : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(memory));
  const auto codes = IntVector(kIsSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  const IntVector codes{memory[0], memory[1], memory[2], memory[3]};
#endif
  return __builtin_convertvector(codes, Vector);
}

/// Rounds and stores kCount adjacent vectors.
template <class Element, int kCount>
ISOBIT_FN void store_codes(void* memory, const Vector* x) {
  auto* bytes = static_cast<math::u8*>(memory);
  const auto codes = [&](int i) __attribute__((always_inline)) { return IntVector(shifted_codes<Element>(x[i])); };
  int i = 0;
#ifdef __AVX512F__
  // Packing saturates, so only the upper limit needs care. What is NaN or too low converts to the least integer.
  constexpr bool kIsSigned = std::is_signed_v<typename Element::Stored>;
  const auto whole = [&](int at) __attribute__((always_inline)) {
    const __mmask16 wanted = kIsSigned ? _mm512_cmp_ps_mask(x[at], x[at], _CMP_ORD_Q) : 0xffff;
    return _mm512_maskz_cvtps_epi32(wanted, _mm512_maskz_min_ps(0xffff, splat(255), x[at]));
  };
  ISOBIT_UNROLL for (; i + 4 <= kCount; i += 4) {
    const __m512i low = _mm512_packs_epi32(whole(i), whole(i + 1)),
                  high = _mm512_packs_epi32(whole(i + 2), whole(i + 3));
    const __m512i order = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
    const __m512i packed = kIsSigned ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high);
    _mm512_storeu_si512(bytes + i * kLanes, _mm512_maskz_permutexvar_epi32(0xffff, order, packed));
  }
#endif
  ISOBIT_UNROLL for (; i < kCount; ++i) {
#ifdef __AVX512F__
    _mm_storeu_si128(reinterpret_cast<__m128i*>(bytes + i * kLanes),
                     _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(codes(i))));
#elif defined(__AVX2__)
    const __m256i lowest = _mm256_shuffle_epi8(__m256i(codes(i)), _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(bytes + i * kLanes),
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(lowest), _mm256_extracti128_si256(lowest, 1)));
#else
    const IntVector lanes = codes(i);
    ISOBIT_UNROLL for (int lane = 0; lane < kLanes; ++lane) bytes[i * kLanes + lane] = math::u8(lanes[lane]);
#endif
  }
}

}  // namespace
}  // namespace isobit::cpu
