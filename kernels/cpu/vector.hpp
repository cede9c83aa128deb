// The few vector operations that the compiler cannot be trusted to find by itself.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "math/element.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

using math::i64;

#ifdef __AVX512F__
constexpr int kLanes = 16;
constexpr int kVectorsPerPanel = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kVectorsPerPanel = 2;
#else
constexpr int kLanes = 4;
constexpr int kVectorsPerPanel = 4;
#endif

using Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias)) = float;

ISOBIT_FN Vector multiply_add(float a, Vector b, Vector c) {
#ifdef __AVX512F__
  return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#else
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = math::fma(a, b[lane], c[lane]);
  return c;
#endif
}

}  // namespace
}  // namespace isobit::cpu
