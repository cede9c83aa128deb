// The inner loops of products whose operands are narrower than float32. narrow_products.cpp is compiled as isa.cpp is.
#pragma once

#include "cpu/isa.hpp"
#include "ir/tensor_cores.hpp"

namespace isobit::cpu {

/// Turns a panel's sums into codes. With s = fma(sum, scale, shift), and r = s rounded to codes, they are:
struct Requantising {
  enum class Form : std::uint8_t {
    plain,             // s
    skip_in_shift,     // fma(sum, scale, fma(skip, skip_scale, shift))
    skip_after_codes,  // fma(skip, skip_scale, fma(r, rounded_scale, last_shift))
    codes_after_skip,  // fma(r, rounded_scale, fma(skip, skip_scale, last_shift))
  };

  Form form;
  bool is_signed, has_signed_skip, is_rounded_signed;
  /// By column. If `scale` is null, it is `one_scale`.
  const float *scale, *shift;
  float one_scale, skip_scale, rounded_scale, last_shift;
  const std::uint8_t* skip;
  std::uint8_t* codes;
  std::int64_t skip_stride, stride;
};

/// A block of an exact product: result[row][column] = Σ over taps, then channels, modulo 2^32.
struct IntegerBlock {
  /// [tap][row]: the adjacent channels, which may be read up to a multiple of four.
  const void* const* a;
  bool is_signed;
  /// A panel: [tap][channel / 4][column][channel % 4], with `width` columns in whole vectors.
  const std::int8_t* b;
  std::int64_t rows, taps, channel_groups, width;
  /// What each column's sums start from.
  const std::int32_t* start;
  /// If not null, it takes the place of `result`.
  const Requantising* requantising;
  /// In float32, or else in int64.
  bool as_floats;
  void* result;
  std::int64_t result_stride;
};

struct NarrowProducts {
  void (*multiply_integers)(const IntegerBlock&);
  /// Adds to what `result` holds, as tensor cores do. If `chain_length` is not 0, they start afresh after that many
  /// channels, and their totals are added in float32.
  void (*accumulate)(const ProductBlock&, const ir::TensorCoreRule&, std::int64_t chain_length);
};

}  // namespace isobit::cpu
