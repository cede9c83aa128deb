// The sum that Hopper's tensor cores compute, bit for bit. docs/numerics.md describes it.
//
// Everything is exact in float64: a product has at most 22 bits, and the aligned terms are integers below 2^27.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"
#include "ir/numerics.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

constexpr int kBlock = ir::kTensorCoreBlock;
constexpr int kHopperColumns = 32;
/// Bits kept below the largest exponent of a block.
constexpr double kAlignedUnits = 0x1p25;
/// A block of smaller terms, which only bfloat16 can have, is aligned as if this were its largest.
constexpr double kLowestTop = 0x1p-133;

/// 2 to the power of x's exponent field, which subnormals share with `least`. A zero takes no part in aligning.
/// Infinities and NaN get a finite one, and then spread through the sum by themselves.
ISOBIT_FN double exponent_power(double x, double least) {
  const double power = math::double_from_bits(math::to_bits(x) & 0x7ff0000000000000ULL);
  return x == 0 ? 0 : power < least ? least : power > 0x1p128 ? 0x1p128 : power;
}

ISOBIT_FN float truncate_to_float(double x) {
  const auto nearest = static_cast<float>(x);
  const bool too_large = math::abs(static_cast<double>(nearest)) > math::abs(x) && math::abs(x) < 0x1p128;
  return math::float_from_bits(math::to_bits(nearest) - (too_large ? 1U : 0U)) + 0.0F;
}

template <int kWidth>
struct Operands {
  double values[kBlock][kWidth];
  double powers[kBlock][kWidth];
};

inline void add_block(const Operands<1>& a, const Operands<kHopperColumns>& b, float* sums) {
  double scales[kHopperColumns];
  double totals[kHopperColumns];
  for (int n = 0; n < kHopperColumns; ++n) scales[n] = exponent_power(sums[n], 0x1p-126);
  for (int k = 0; k < kBlock; ++k) {
    for (int n = 0; n < kHopperColumns; ++n) {
      const double power = a.powers[k][0] * b.powers[k][n];
      scales[n] = power > scales[n] ? power : scales[n];
    }
  }
  for (int n = 0; n < kHopperColumns; ++n) {
    scales[n] = kAlignedUnits / (scales[n] < kLowestTop ? kLowestTop : scales[n]);
    totals[n] = math::trunc(sums[n] * scales[n]);
  }
  for (int k = 0; k < kBlock; ++k) {
    for (int n = 0; n < kHopperColumns; ++n) totals[n] += math::trunc(a.values[k][0] * b.values[k][n] * scales[n]);
  }
  for (int n = 0; n < kHopperColumns; ++n) sums[n] = truncate_to_float(totals[n] / scales[n]);
}

template <class Half, int kWidth>
ISOBIT_FN void unpack(Operands<kWidth>& operands, const math::u16* source, std::int64_t stride, std::int64_t depth,
                      std::int64_t width, double least) {
  operands = {};
  for (std::int64_t k = 0; k < depth; ++k) {
    for (std::int64_t n = 0; n < width; ++n) {
      operands.values[k][n] = Half::decode(source[k * stride + n]);
      operands.powers[k][n] = exponent_power(operands.values[k][n], least);
    }
  }
}

template <class Half>
void accumulate_columns(const ProductBlock& block, std::int64_t first, double least) {
  const std::int64_t width = block.columns - first < kHopperColumns ? block.columns - first : kHopperColumns;
  Operands<1> a;
  Operands<kHopperColumns> b;
  for (std::int64_t tap = 0; tap < block.taps; ++tap) {
    for (std::int64_t channel = 0; channel < block.channels; channel += kBlock) {
      const std::int64_t depth = block.channels - channel < kBlock ? block.channels - channel : kBlock;
      const auto* weights =
          static_cast<const math::u16*>(block.b) + (tap * block.channels + channel) * block.b_stride + first;
      unpack<Half>(b, weights, block.b_stride, depth, width, least);
      for (std::int64_t row = 0; row < block.rows; ++row) {
        unpack<Half>(a, static_cast<const math::u16*>(block.a[tap * block.rows + row]) + channel, 1, depth, 1, least);
        float* result = block.result + row * block.result_stride + first;
        float sums[kHopperColumns] = {};
        for (std::int64_t n = 0; n < width; ++n) sums[n] = result[n];
        add_block(a, b, sums);
        for (std::int64_t n = 0; n < width; ++n) result[n] = sums[n];
      }
    }
  }
}

inline void accumulate_like_hopper(const ProductBlock& block, DType dtype) {
  for (std::int64_t first = 0; first < block.columns; first += kHopperColumns) {
    if (dtype == DType::f16) {
      accumulate_columns<math::F16>(block, first, 0x1p-14);
    } else {
      accumulate_columns<math::BF16>(block, first, 0x1p-126);
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
