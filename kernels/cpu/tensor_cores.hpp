// The sum that tensor cores compute, bit for bit. docs/numerics.md describes it.
//
// Everything is exact in float64: a product has at most 22 bits, and the aligned terms are integers below 2^27.
#pragma once

#include "cpu/narrow_products.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

constexpr int kLargestBlock = 32;
constexpr int kSummedColumns = 32;

/// A rule's exponents and widths, as the numbers that the loops work with.
struct Alignment {
  double units, lowest_top;
  math::u32 result_mask;
};

/// 2 to the power of x's exponent field, which subnormals share with `least`. A zero takes no part in aligning.
/// Infinities and NaN get a finite one, and then spread through the sum by themselves.
ISOBIT_FN double exponent_power(double x, double least) {
  const double power = math::double_from_bits(math::to_bits(x) & 0x7ff0000000000000ULL);
  return x == 0 ? 0 : power < least ? least : power > 0x1p128 ? 0x1p128 : power;
}

ISOBIT_FN float truncate_to_float(double x, math::u32 mask) {
  const auto nearest = static_cast<float>(x);
  const bool too_large = math::abs(static_cast<double>(nearest)) > math::abs(x) && math::abs(x) < 0x1p128;
  return math::float_from_bits((math::to_bits(nearest) - (too_large ? 1U : 0U)) & mask) + 0.0F;
}

template <int kWidth>
struct Operands {
  double values[kLargestBlock][kWidth];
  double powers[kLargestBlock][kWidth];
};

inline void add_block(const Operands<1>& a, const Operands<kSummedColumns>& b, std::int64_t depth, Alignment alignment,
                      float* sums) {
  double scales[kSummedColumns];
  double totals[kSummedColumns];
  for (int n = 0; n < kSummedColumns; ++n) scales[n] = exponent_power(sums[n], 0x1p-126);
  for (std::int64_t k = 0; k < depth; ++k) {
    for (int n = 0; n < kSummedColumns; ++n) {
      const double power = a.powers[k][0] * b.powers[k][n];
      scales[n] = power > scales[n] ? power : scales[n];
    }
  }
  for (int n = 0; n < kSummedColumns; ++n) {
    scales[n] = alignment.units / (scales[n] < alignment.lowest_top ? alignment.lowest_top : scales[n]);
    totals[n] = math::trunc(sums[n] * scales[n]);
  }
  for (std::int64_t k = 0; k < depth; ++k) {
    for (int n = 0; n < kSummedColumns; ++n) totals[n] += math::trunc(a.values[k][0] * b.values[k][n] * scales[n]);
  }
  for (int n = 0; n < kSummedColumns; ++n) sums[n] = truncate_to_float(totals[n] / scales[n], alignment.result_mask);
}

struct Tf32 {
  using Stored = float;
  ISOBIT_FN float decode(Stored x) { return math::round_to_tf32(x); }
};

/// One tap of a block, for up to kSummedColumns columns. `least` is the smallest normal number of the operands' type.
template <class Element>
class TensorCoreTap {
 public:
  using Stored = typename Element::Stored;

  TensorCoreTap(const ProductBlock& block, const ir::TensorCoreRule& rule, double least, std::int64_t first_column)
      : block_(block),
        step_(rule.block),
        alignment_{math::detail::power_of_two<double>(rule.aligned_bits),
                   math::detail::power_of_two<double>(rule.least_exponent), ~0U << (23 - rule.result_bits)},
        least_(least),
        first_column_(first_column),
        width_(block.columns - first_column < kSummedColumns ? block.columns - first_column : kSummedColumns) {}

  /// Adds channels [begin, end) to the sums of `count` rows from `first_row`.
  void add(std::int64_t tap, std::int64_t begin, std::int64_t end, std::int64_t first_row, std::int64_t count,
           float (*sums)[kSummedColumns]) {
    for (std::int64_t channel = begin; channel < end; channel += step_) {
      const std::int64_t depth = end - channel < step_ ? end - channel : step_;
      const Stored* weights =
          static_cast<const Stored*>(block_.b) + (tap * block_.channels + channel) * block_.b_stride;
      unpack(b_, weights + first_column_, block_.b_stride, depth, width_);
      for (std::int64_t row = 0; row < count; ++row) {
        unpack(a_, static_cast<const Stored*>(block_.a[tap * block_.rows + first_row + row]) + channel, 1, depth, 1);
        add_block(a_, b_, depth, alignment_, sums[row]);
      }
    }
  }

  [[nodiscard]] std::int64_t width() const { return width_; }

 private:
  template <int kWidth>
  void unpack(Operands<kWidth>& operands, const Stored* source, std::int64_t stride, std::int64_t depth,
              std::int64_t width) const {
    for (std::int64_t k = 0; k < depth; ++k) {
      for (std::int64_t n = 0; n < width; ++n) {
        operands.values[k][n] = Element::decode(source[k * stride + n]);
        operands.powers[k][n] = exponent_power(operands.values[k][n], least_);
      }
    }
  }

  const ProductBlock& block_;
  std::int64_t step_;
  Alignment alignment_;
  double least_;
  std::int64_t first_column_, width_;
  Operands<1> a_{};
  Operands<kSummedColumns> b_{};
};

template <class Element>
void accumulate_elements(const ProductBlock& block, const ir::TensorCoreRule& rule, std::int64_t chain_length,
                         double least) {
  constexpr std::int64_t kRows = 64;
  const bool has_chains = chain_length != 0;
  const std::int64_t length = has_chains ? chain_length : block.channels;
  for (std::int64_t column = 0; column < block.columns; column += kSummedColumns) {
    TensorCoreTap<Element> taps(block, rule, least, column);
    for (std::int64_t first = 0; first < block.rows; first += kRows) {
      const std::int64_t rows = block.rows - first < kRows ? block.rows - first : kRows;
      float sums[kRows][kSummedColumns] = {};
      const auto for_each_sum = [&](auto visit) {
        for (std::int64_t row = 0; row < rows; ++row) {
          for (std::int64_t n = 0; n < taps.width(); ++n)
            visit(sums[row][n], block.result[(first + row) * block.result_stride + column + n]);
        }
      };
      for (std::int64_t tap = 0; tap < block.taps; ++tap) {
        for (std::int64_t begin = 0; begin < block.channels; begin += length) {
          for_each_sum([&](float& sum, float result) { sum = has_chains ? 0 : result; });
          taps.add(tap, begin, begin + length < block.channels ? begin + length : block.channels, first, rows, sums);
          for_each_sum([&](float sum, float& result) { result = has_chains ? result + sum : sum; });
        }
      }
    }
  }
}

inline void accumulate_like_tensor_cores(const ProductBlock& block, const ir::TensorCoreRule& rule,
                                         std::int64_t chain_length) {
  if (rule.operands == DType::f16) return accumulate_elements<math::F16>(block, rule, chain_length, 0x1p-14);
  if (rule.operands == DType::bf16) return accumulate_elements<math::BF16>(block, rule, chain_length, 0x1p-126);
  if (rule.operands == DType::f32) return accumulate_elements<Tf32>(block, rule, chain_length, 0x1p-126);
  accumulate_elements<math::Float8>(block, rule, chain_length, 0x1p-6);
}

}  // namespace
}  // namespace isobit::cpu
