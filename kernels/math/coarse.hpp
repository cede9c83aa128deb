// Cheap forms for results that the caller rounds to float16 or bfloat16. They take any float.
//
// Their error is below half an ulp of either type (2.4e-4 at the tightest), so the rounded result is within one ulp.
// They run in tensor-core epilogues, where every instruction counts: no division, no conversion and no branch.
#pragma once

#include "math/coefficients.hpp"
#include "math/format.hpp"

namespace isobit::math {
namespace detail {

// a * b + c clamped to [0, 1], with 0 for NaN: one GPU instruction that both scales and clamps an argument.
ISOBIT_FN float saturating_fma(float a, float b, float c) {
#if ISOBIT_GPU_ARCH
  return __saturatef(fma(a, b, c));
#else
  const float sum = fma(a, b, c);
  return at_most(sum > 0 ? sum : 0.0f, 1.0f);
#endif
}

// 2^(a * b) = fraction * 2^n. exponent_field is n + offset, moved to where a float keeps its exponent.
struct CoarsePower {
  float fraction;
  u32 exponent_field;
};

ISOBIT_FN CoarsePower split_coarse_exp2(float a, float b, i32 offset) {
  const float shifter = Format<float>::integer_shifter + float(offset);
  const float shifted = fma(a, b, shifter);
  const float rest = fma(a, b, shifter - shifted);
  return {fma(rest, coarse_exp2_series(rest), 1.0f), to_bits(shifted) << 23};
}

// 2^(a * b + offset) within 1.1e-4, where that is a normal float. A NaN gives a meaningless value.
ISOBIT_FN float coarse_exp2(float a, float b, i32 offset) {
  const CoarsePower power = split_coarse_exp2(a, b, offset);
  return float_from_bits(to_bits(power.fraction) + power.exponent_field);
}

// reciprocal_gain * 4^-shift / x within 1.2e-4, as the product of two factors. Negating the bits of x gives an
// estimate within 1.5%, and one Newton step follows. Callers fold the gain into their constants.
struct Factors {
  float estimate;
  float correction;
};

ISOBIT_FN Factors scaled_reciprocal(float x, i32 shift) {
  const float scale = power_of_two<float>(-shift);
  const float estimate = float_from_bits(to_bits(Constants<float>::sqrt2) + to_bits(scale) - to_bits(x));
  return {estimate, fma(-x, estimate, reciprocal_step * scale)};
}

constexpr int sigmoid_span = 192;  // Binades between the two clamps.
constexpr float sigmoid_unit = Constants<float>::log2_e / sigmoid_span;

// sigmoid(z), given a * b = z * sigmoid_unit. A NaN gives a number, so the caller must bring it back.
ISOBIT_FN Factors coarse_sigmoid(float a, float b) {
  // Clamps exp(-z) to [2^-24, 2^168], and carries it times 2^-100 so that bfloat16's subnormals stay within reach.
  constexpr int below_one = 24;
  const float position = saturating_fma(a, -b, float(below_one) / sigmoid_span);
  const float decay = coarse_exp2(position, sigmoid_span, -below_one - 100);
  return scaled_reciprocal(fma(decay, reciprocal_gain, reciprocal_gain * 0x1p-100f), 50);
}

}  // namespace detail

namespace coarse {

// For softmax: x <= 0 or NaN. Exactly 1 at 0 and +0 from -88 down, and within 1.1e-4 above -87.
ISOBIT_FN float exp_nonpositive(float x) {
  // At -88 the exponent field is 0, which makes the second factor +0.
  const detail::CoarsePower power =
      detail::split_coarse_exp2(detail::at_least(x, -88.0f), detail::Constants<float>::log2_e, 127);
  return power.fraction * float_from_bits(power.exponent_field);
}

ISOBIT_FN float exp(float x) {
  // Squaring exp(x / 2), clamped to [2^-80, 2^80], overflows and underflows by itself.
  constexpr int span = 160;
  const float position = detail::saturating_fma(x, detail::Constants<float>::log2_e / (2 * span), 0.5f);
  const float root = detail::coarse_exp2(position, span, -span / 2);
  return detail::at_least(x, root * root);  // exp(x) > x, so this only brings a NaN back.
}

ISOBIT_FN float sigmoid(float x) {
  const detail::Factors result = detail::coarse_sigmoid(x, detail::sigmoid_unit);
  const float zero_or_nan = detail::at_most(abs(x), 0.0f);
  return fma(result.estimate, result.correction, zero_or_nan);
}

ISOBIT_FN float silu(float x) {
  const detail::Factors gate = detail::coarse_sigmoid(x, detail::sigmoid_unit);
  return gate.estimate * gate.correction * detail::at_least(x, -128.0f);  // The bound avoids 0 * -infinity.
}

ISOBIT_FN float gelu_tanh(float x) {
  using C = detail::Constants<float>;
  const float slope = fma(x * x, C::gelu_cubic * detail::sigmoid_unit, C::gelu_linear * detail::sigmoid_unit);
  const detail::Factors gate = detail::coarse_sigmoid(x, slope);
  return gate.estimate * gate.correction * detail::at_least(x, -128.0f);
}

// max(x, 0) - |x| Phi(-|x|). The tail is formed 2^32 times too large, since it ends among the subnormals.
ISOBIT_FN float gelu(float x) {
  const float magnitude = detail::at_most(abs(x), 13.75f);
  const float tail = detail::coarse_exp2(magnitude, detail::coarse_gelu_series(magnitude), 32 - 1) * 0x1p-32f;
  return fma(-magnitude, tail, detail::at_least(x, -0.0f));
}

ISOBIT_FN float tanh(float x) {
  const float clamped = detail::clamp_magnitude(x, 5.0f);
  const float square = clamped * clamped;
  const detail::Factors inverse = detail::scaled_reciprocal(detail::coarse_tanh_denominator(square), 0);
  return detail::coarse_tanh_numerator(square) * inverse.estimate * inverse.correction * clamped;
}

ISOBIT_FN float erf(float x) {
  const float clamped = detail::clamp_magnitude(x, 2.75f);
  return clamped * detail::coarse_erf_series(clamped * clamped);
}

}  // namespace coarse
}  // namespace isobit::math
