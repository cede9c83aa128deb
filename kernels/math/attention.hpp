// The steps of attention's running softmax that are not sums of products. The GPU and its emulation share them.
// docs/numerics.md describes the whole.
#pragma once

#include "math/hopper_exp2.hpp"
#include "math/ops.hpp"

namespace isobit::math {

ISOBIT_FN float minus_infinity() { return float_from_bits(0xff800000); }

// The constants that lead from a product of a query and a key to its weight.
struct ScoreUnits {
  // The product is first multiplied by `factor`. With a soft cap, its tanh is taken then.
  float factor;
  // A score is `scale` times that. `per_bias` is the reciprocal.
  float scale, per_bias;
  // The weight doubles `rate` times for each unit. `round_rate` is the next power of two.
  float rate, round_rate;
};

// A weight is the exponential of fma(score, rate, -offset).
struct Origin {
  float rate, offset;
};

// A row that is all masked so far has weights of 0.
ISOBIT_FN float finite_offset(float offset) { return offset == minus_infinity() ? 0.0f : offset; }

// Weights in base e, by the library's coarse exponential.
struct NaturalWeights {
  ISOBIT_FN ScoreUnits units(float scale, float cap) {
    return {cap != 0 ? scale / cap : 1.0f, cap != 0 ? cap : scale, 0.0f, 0.0f, 0.0f};
  }
  ISOBIT_FN float score(float product, float bias, ScoreUnits units) { return fma(product, units.scale, bias); }
  ISOBIT_FN float score(float product, ScoreUnits units) { return score(product, 0.0f, units); }
  ISOBIT_FN Origin origin(float largest, ScoreUnits) { return {1.0f, largest}; }
  ISOBIT_FN float power(float exponent) { return coarse::exp_nonpositive(exponent); }
};

// Weights in base 2. The scale goes into the exponent's one FMA, so a score without a bias costs nothing.
struct BinaryWeights {
  // The largest product must give the largest score, and a bias must not overflow.
  ISOBIT_FN ScoreUnits units(float scale, float cap) {
    ScoreUnits units = NaturalWeights::units(scale, cap);
    if (!(units.scale >= 0x1p-20f && units.scale <= 0x1p20f)) units.factor = scale, units.scale = 1.0f;
    units.per_bias = 1 / units.scale;
    units.rate = units.scale * detail::Constants<float>::log2_e;
    units.round_rate = float_from_bits((to_bits(units.rate) + 0x7fffff) & 0x7f800000);
    return units;
  }
  ISOBIT_FN float score(float product, float bias, ScoreUnits units) { return fma(bias, units.per_bias, product); }
  ISOBIT_FN float score(float product, ScoreUnits) { return product; }
  // Rounding a huge offset would move all weights out of range. With a power of two as the rate, it is exact.
  ISOBIT_FN Origin origin(float largest, ScoreUnits units) {
    const float rate = abs(largest * units.rate) < 0x1p24f ? units.rate : units.round_rate;
    return {rate, largest * rate};
  }
  // Only Hopper's instruction has been measured. Later GPUs are probed for it, and earlier ones take a polynomial.
  ISOBIT_FN float power(float exponent) {
    return ISOBIT_GPU_ARCH == 0 || ISOBIT_GPU_ARCH >= 900 ? hopper_exp2(exponent) : polynomial_power(exponent);
  }
  ISOBIT_FN float polynomial_power(float exponent) {
    const detail::CoarsePower power = detail::split_coarse_exp2(detail::at_least(exponent, -127.0f), 1.0f, 127);
    return power.fraction * float_from_bits(power.exponent_field);
  }
};

// Those of a GPU before Hopper, on the CPU.
struct PolynomialWeights : BinaryWeights {
  ISOBIT_FN float power(float exponent) { return polynomial_power(exponent); }
};

template <class Weights>
ISOBIT_FN float softmax_weight(float score, Origin origin) {
  return Weights::power(fma(score, origin.rate, -finite_offset(origin.offset)));
}

// The factor that moves sums from one offset to a larger one.
template <class Weights>
ISOBIT_FN float softmax_correction(float from, float to) {
  return Weights::power(from - finite_offset(to));
}

// Adds the sums of a segment of keys to those of the segments before it.
struct SegmentMerge {
  float offset, earlier_factor, later_factor;
};

template <class Weights>
ISOBIT_FN SegmentMerge merge_segments(float earlier_offset, float later_offset) {
  const float offset = max(earlier_offset, later_offset);
  return {offset, softmax_correction<Weights>(earlier_offset, offset),
          softmax_correction<Weights>(later_offset, offset)};
}

ISOBIT_FN float merged(float earlier, float later, SegmentMerge merge) {
  return fma(earlier, merge.earlier_factor, later * merge.later_factor);
}

// `total` is the sum of the row's weights, and `inverse` is 1 / total.
ISOBIT_FN float normalised(float sum, float total, float inverse, bool zero_if_empty, bool zero_if_nan) {
  return (zero_if_empty && total == 0) || (zero_if_nan && is_nan(total)) ? 0.0f : fma(sum, inverse, 0.0f);
}

}  // namespace isobit::math
