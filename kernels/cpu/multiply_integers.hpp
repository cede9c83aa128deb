// The exact product of 8-bit integers: a tile of int32 sums in registers, each lane of which takes four terms at a
// time.
//
// No step saturates. That rules out x86's pmaddubsw, so without VNNI the bytes are widened to 16 bits first.
#pragma once

#include "cpu/codes.hpp"
#include "cpu/narrow_products.hpp"
#include "cpu/vector.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

using Words __attribute__((vector_size(4 * kLanes))) = unsigned;
using Shorts __attribute__((vector_size(4 * kLanes))) = short;
using UnsignedShorts __attribute__((vector_size(4 * kLanes))) = unsigned short;
using Longs __attribute__((vector_size(8 * kLanes))) = i64;

template <class T>
ISOBIT_FN T read_at(const void* memory, std::int64_t bytes) {
  T value;
  __builtin_memcpy(&value, static_cast<const char*>(memory) + bytes, sizeof value);
  return value;
}

/// The products of neighbouring lanes, added in pairs. Those of two bytes fit 16 bits.
ISOBIT_FN Words add_pairs_of_products(Shorts a, Shorts b) {
#ifdef __AVX512F__
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto products = Words(a * b);
  return Words((IntVector(products << 16U) >> 16) + (IntVector(products) >> 16));
#endif
}

struct WidenedBytes {
  /// The rest hold the operands, which take two registers each.
  static constexpr int kSums = kLanes == 16 ? 16 : 8;
  static constexpr bool kTakesSigned = true;

  struct Operand {
    Shorts even, odd;
  };
  template <bool kSigned>
  ISOBIT_FN Operand operand(Words bytes) {
    const auto pairs = UnsignedShorts(bytes);
    if constexpr (kSigned) return {Shorts(pairs << 8) >> 8, Shorts(pairs) >> 8};
    return {Shorts(pairs & 0xff), Shorts(pairs >> 8)};
  }
  ISOBIT_FN void add(Words& sum, Operand a, Operand b) {
    sum += add_pairs_of_products(a.even, b.even) + add_pairs_of_products(a.odd, b.odd);
  }
};

#ifdef __AVX512F__
struct VnniBytes {
  static constexpr int kSums = kAccumulators;
  static constexpr bool kTakesSigned = false;

  using Operand = Words;
  template <bool kSigned>
  ISOBIT_FN Operand operand(Words bytes) {
    return bytes;
  }
  ISOBIT_FN void add(Words& sum, Operand a, Operand b) { asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
};
#endif

template <Requantising::Form kForm, int kVectors>
ISOBIT_FN void requantise_as(const Requantising steps, const Words* sums, std::int64_t first, std::int64_t rows) {
  using Form = Requantising::Form;
  Vector scale[kVectors], shift[kVectors];
  ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
    scale[v] = steps.scale != nullptr ? load(steps.scale + v * kLanes) : splat(steps.one_scale);
    shift[v] = load(steps.shift + v * kLanes);
  }
  const Vector skip_scale = splat(steps.skip_scale), rounded_scale = splat(steps.rounded_scale);
  ISOBIT_ROLLED for (std::int64_t row = first; row < first + rows; ++row, sums += kVectors) {
    Vector x[kVectors], skip[kVectors] = {};
    if constexpr (kForm != Form::plain) {
      const std::uint8_t* codes = steps.skip + row * steps.skip_stride;
      __builtin_prefetch(codes + rows * steps.skip_stride);
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        skip[v] = steps.has_signed_skip ? load_codes<math::QInt8>(reinterpret_cast<const math::i8*>(codes) + v * kLanes)
                                        : load_codes<math::QUInt8>(codes + v * kLanes);
      }
    }
    ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
      x[v] = multiply_add(__builtin_convertvector(IntVector(sums[v]), Vector), scale[v],
                          kForm == Form::skip_in_shift ? multiply_add(skip[v], skip_scale, shift[v]) : shift[v]);
      if constexpr (kForm >= Form::skip_after_codes) {
        const Vector r =
            steps.is_rounded_signed ? rounded_to_codes<math::QInt8>(x[v]) : rounded_to_codes<math::QUInt8>(x[v]);
        x[v] = kForm == Form::skip_after_codes
                   ? multiply_add(skip[v], skip_scale, multiply_add(r, rounded_scale, splat(steps.last_shift)))
                   : multiply_add(r, rounded_scale, multiply_add(skip[v], skip_scale, splat(steps.last_shift)));
      }
    }
    std::uint8_t* codes = steps.codes + row * steps.stride;
    steps.is_signed ? store_codes<math::QInt8, kVectors>(codes, x) : store_codes<math::QUInt8, kVectors>(codes, x);
  }
}

template <int kVectors>
[[gnu::noinline, gnu::flatten]] void requantise(const Requantising& steps, const Words* sums, std::int64_t first,
                                                std::int64_t rows) {
  using Form = Requantising::Form;
  switch (steps.form) {
    case Form::plain: return requantise_as<Form::plain, kVectors>(steps, sums, first, rows);
    case Form::skip_in_shift: return requantise_as<Form::skip_in_shift, kVectors>(steps, sums, first, rows);
    case Form::skip_after_codes: return requantise_as<Form::skip_after_codes, kVectors>(steps, sums, first, rows);
    default: return requantise_as<Form::codes_after_skip, kVectors>(steps, sums, first, rows);
  }
}

/// Where only unsigned rows can be multiplied, signed ones are raised by 128, and the sums start that much lower.
constexpr unsigned kRaise = 0x80808080U;

template <class Bytes, bool kSigned, int kRows, int kVectors>
[[gnu::noinline, gnu::flatten]] void multiply_integer_tile(const IntegerBlock& block, std::int64_t row,
                                                           const Words* start) {
  constexpr std::int64_t kBytes = sizeof(Words);
  constexpr bool kRaises = kSigned && !Bytes::kTakesSigned;
  Words sums[kRows][kVectors];
  ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
    ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = start[v];
  }
  const std::int8_t* b = block.b;
  const std::int64_t end = 4 * block.channel_groups, stride = 4 * block.width;
  for (std::int64_t tap = 0; tap < block.taps; ++tap) {
    const void* a[kRows];
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) a[r] = block.a[tap * block.rows + row + r];
    ISOBIT_ROLLED for (std::int64_t channel = 0; channel != end; channel += 4, b += stride) {
      typename Bytes::Operand weights[kVectors];
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
          Bytes::template operand<true>(read_at<Words>(b, v * kBytes));
      ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
        Words terms = Words{} + read_at<unsigned>(a[r], channel);
        // Otherwise the compiler flips the bits in a general register, from which a broadcast is slower.
#ifdef __AVX512F__
        if constexpr (kRaises) asm("" : "+v"(terms));
#endif
        const auto left = Bytes::template operand<kSigned>(kRaises ? terms ^ kRaise : terms);
        ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) Bytes::add(sums[r][v], left, weights[v]);
      }
    }
  }
  if (block.requantising != nullptr) {
    Words finished[kRows * kVectors];
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) finished[r * kVectors + v] = sums[r][v];
    }
    return requantise<kVectors>(*block.requantising, finished, row, kRows);
  }
  const auto write = [&]<class Number, class Numbers>() __attribute__((always_inline)) {
    Number* result = static_cast<Number*>(block.result) + row * block.result_stride;
    const std::int64_t result_stride = block.result_stride;
    ISOBIT_UNROLL for (int r = 0; r < kRows; ++r) {
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Numbers values = __builtin_convertvector(IntVector(sums[r][v]), Numbers);
        __builtin_memcpy(result + r * result_stride + v * kLanes, &values, sizeof values);
      }
    }
  };
  block.as_floats ? write.template operator()<float, Vector>() : write.template operator()<i64, Longs>();
}

template <class Bytes, bool kSigned, int kVectors, int kRows>
ISOBIT_FN void multiply_integer_rows(const IntegerBlock& block, std::int64_t row, const Words* start) {
  // A tile of one or two rows would wait for its own sums, so the last rows are shared evenly.
  const auto takes = [](std::int64_t left) {
    return left >= kRows && (kRows < 5 || left == kRows || left >= kRows + 3);
  };
  for (; takes(block.rows - row); row += kRows)
    multiply_integer_tile<Bytes, kSigned, kRows, kVectors>(block, row, start);
  if constexpr (kRows > 1)
    multiply_integer_rows < Bytes, kSigned, kVectors, kRows<5 ? kRows - 1 : 4>(block, row, start);
}

template <class Bytes, int kVectors = kVectorsPerPanel>
void multiply_integers(const IntegerBlock& block) {
  if constexpr (kVectors > 1) {
    if (block.width < std::int64_t{kVectors} * kLanes) return multiply_integers<Bytes, kVectors - 1>(block);
  }
  constexpr int kRows = Bytes::kSums / kVectors < kMostTileRows ? Bytes::kSums / kVectors : kMostTileRows;
  Words start[kVectors];
  __builtin_memcpy(start, block.start, sizeof start);
  if (!block.is_signed) return multiply_integer_rows<Bytes, false, kVectors, kRows>(block, 0, start);
  if constexpr (!Bytes::kTakesSigned) {
    Words excess[kVectors] = {};
    for (std::int64_t group = 0; group < block.taps * block.channel_groups; ++group) {
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v)
          Bytes::add(excess[v], Words{} + kRaise, read_at<Words>(block.b, 4 * (group * block.width + v * kLanes)));
    }
    ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) start[v] -= excess[v];
  }
  multiply_integer_rows<Bytes, true, kVectors, kRows>(block, 0, start);
}

}  // namespace
}  // namespace isobit::cpu
