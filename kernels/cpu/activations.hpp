// The commonest functions of float32. They take the maths library's steps, and a test holds them to its bits for every
// input.
//
// A compiler's loop over the library's forms takes twice as long: it waits for each step of one vector, where these
// advance several, and it scales by a power of two in two steps. AVX-512 does that in one for any exponent. Elsewhere
// one product does for tame arguments, and the others take the library's form.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"
#include "math/ops.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

#define ISOBIT_EACH ISOBIT_UNROLL for (int i = 0; i < kCount; ++i)

template <class Function>
ISOBIT_FN Vector in_each_lane(Vector x, Function function) {
  Vector result = x;
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(x[lane]);
  return result;
}

ISOBIT_FN Vector magnitude_of(Vector x) { return Vector(IntVector(x) & INT32_MAX); }
ISOBIT_FN Vector negative_magnitude(Vector x) { return Vector(IntVector(x) | INT32_MIN); }

/// False for NaN.
template <int kCount>
ISOBIT_FN bool are_within(const Vector (&x)[kCount], float bound) {
  IntVector largest{};
  ISOBIT_EACH {
    const auto magnitude = IntVector(magnitude_of(x[i]));
    largest = magnitude > largest ? magnitude : largest;
  }
  return !any(largest > IntVector(splat(bound)));
}

#ifdef __AVX512F__

constexpr bool kScalesAnything = true;
constexpr int kLongestGroup = 6;

// The masked forms, because g++ 12 warns of the undefined operand in the plain ones.
constexpr __mmask16 kAllLanes = 0xffff;
ISOBIT_FN Vector at_least(Vector x, float bound) { return _mm512_maskz_max_ps(kAllLanes, splat(bound), x); }
ISOBIT_FN Vector at_most(Vector x, float bound) { return _mm512_maskz_min_ps(kAllLanes, splat(bound), x); }
ISOBIT_FN Vector scaled(Vector x, Vector exponent) { return _mm512_maskz_scalef_ps(kAllLanes, x, exponent); }

/// As `scaled`, for a fraction from 1/2 to 2. An underflow is slow on Intel's cores, and masked scores all
/// end in one. So a tiny result is found as a count of the least subnormal, which is what its bits are.
ISOBIT_FN Vector scaled_without_underflow(Vector fraction, Vector exponent) {
  const __mmask16 tiny = _mm512_cmp_ps_mask(exponent, splat(-125), _CMP_LT_OQ);
  const Vector result = scaled(fraction, _mm512_mask_add_ps(exponent, tiny, exponent, splat(149)));
  return _mm512_castsi512_ps(_mm512_mask_cvtps_epi32(_mm512_castps_si512(result), tiny, result));
}

#else

constexpr bool kScalesAnything = false;
constexpr int kLongestGroup = 4;

ISOBIT_FN Vector at_least(Vector x, float bound) { return splat(bound) > x ? splat(bound) : x; }
ISOBIT_FN Vector at_most(Vector x, float bound) { return splat(bound) < x ? splat(bound) : x; }
/// For the exponent of a normal number.
ISOBIT_FN Vector scaled(Vector x, Vector exponent) {
  constexpr float kBiasedShifter = math::detail::Format<float>::integer_shifter + 127;
  using Bits __attribute__((vector_size(4 * kLanes))) = math::u32;
  return x * Vector(Bits(exponent + kBiasedShifter) << 23U);
}
ISOBIT_FN Vector scaled_without_underflow(Vector fraction, Vector exponent) { return scaled(fraction, exponent); }

#endif

constexpr float kExpLimit = math::detail::exp_limit<float>;

/// exp(x) = fraction * 2^exponent. `low`, if not null, is added to x.
template <int kCount>
struct ScaledExp {
  [[gnu::always_inline]] explicit ScaledExp(const Vector* x, const Vector* low = nullptr) {
    using Constants = math::detail::Constants<float>;
    constexpr float kShifter = math::detail::Format<float>::integer_shifter;
    Vector rest[kCount];
    ISOBIT_EACH exponent[i] = multiply_add(x[i], splat(Constants::log2_e), splat(kShifter)) - kShifter;
    ISOBIT_EACH {
      const Vector correction = exponent[i] * -Constants::ln2_low;
      rest[i] =
          multiply_add(exponent[i], splat(-Constants::ln2), x[i]) + (low == nullptr ? correction : correction + low[i]);
    }
    ISOBIT_EACH fraction[i] = in_each_lane(rest[i], [](float r) { return math::detail::exp_series(r); });
    ISOBIT_EACH fraction[i] = 1 + multiply_add(rest[i] * rest[i], fraction[i], rest[i]);
  }

  Vector fraction[kCount], exponent[kCount];
};

/// Up to this magnitude an exponential is a normal number.
constexpr float kTameExponent = 80;

// Each has a `quick` form, which takes any argument if kScalesAnything, and otherwise those up to kTame.

struct Exp {
  static constexpr float kTame = kTameExponent;
  ISOBIT_FN float any(float x) { return math::exp(x); }
  template <int kCount>
  ISOBIT_FN void quick(Vector (&x)[kCount]) {
    ISOBIT_EACH x[i] = at_most(at_least(x[i], -kExpLimit), kExpLimit);
    const ScaledExp<kCount> power(x);
    ISOBIT_EACH x[i] = scaled_without_underflow(power.fraction[i], power.exponent[i]);
  }
};

/// For arguments that are known to be tame, or NaN.
template <int kCount>
ISOBIT_FN void tame_exp(Vector (&x)[kCount]) {
  const ScaledExp<kCount> power(x);
  ISOBIT_EACH x[i] = scaled(power.fraction[i], power.exponent[i]);
}

struct Sigmoid {
  static constexpr float kTame = kTameExponent;
  ISOBIT_FN float any(float x) { return math::sigmoid(x); }
  template <int kCount>
  ISOBIT_FN void quick(Vector (&x)[kCount]) {
    Vector decay[kCount];
    ISOBIT_EACH decay[i] = negative_magnitude(x[i]);
    Exp::quick(decay);
    ISOBIT_EACH x[i] = (x[i] < 0 ? decay[i] : splat(1)) / (1 + decay[i]);
  }
};

struct Silu {
  static constexpr float kTame = kTameExponent;
  ISOBIT_FN float any(float x) { return math::silu(x); }
  template <int kCount>
  ISOBIT_FN void quick(Vector (&x)[kCount]) {
    Vector argument[kCount];
    ISOBIT_EACH argument[i] = at_least(negative_magnitude(x[i]), -kExpLimit);
    const ScaledExp<kCount> decay(argument);
    ISOBIT_EACH {
      const IntVector negative = x[i] < 0;
      const Vector quotient =
          (negative ? argument[i] * decay.fraction[i] : x[i]) / (1 + scaled(decay.fraction[i], decay.exponent[i]));
      x[i] = negative ? scaled(quotient, decay.exponent[i]) : quotient;
    }
  }
};

struct Tanh {
  static constexpr float kTame = kTameExponent;
  ISOBIT_FN float any(float x) { return math::tanh(x); }
  template <int kCount>
  ISOBIT_FN void quick(Vector (&x)[kCount]) {
    Vector magnitude[kCount];
    Vector doubled[kCount];
    ISOBIT_EACH magnitude[i] = at_most(magnitude_of(x[i]), 20);
    ISOBIT_EACH doubled[i] = 2 * magnitude[i];
    const ScaledExp<kCount> growth(doubled);
    ISOBIT_EACH {
      const Vector square = magnitude[i] * magnitude[i];
      const Vector series = in_each_lane(square, [](float s) { return math::detail::tanh_series(s); });
      const Vector near_zero = multiply_add(magnitude[i] * square, series, magnitude[i]);
      const Vector near_one = 1 - 2 / (scaled(growth.fraction[i], growth.exponent[i]) + 1);
      x[i] = Vector(IntVector(magnitude[i] < 0.625F ? near_zero : near_one) | (IntVector(x[i]) & INT32_MIN));
    }
  }
};

struct Gelu {
  static constexpr float kTame = 12;
  ISOBIT_FN float any(float x) { return math::gelu(x); }
  template <int kCount>
  ISOBIT_FN void quick(Vector (&x)[kCount]) {
    constexpr float kLimit = 15;
    Vector magnitude[kCount];
    Vector high[kCount];
    Vector low[kCount];
    ISOBIT_EACH magnitude[i] = at_most(magnitude_of(x[i]), kLimit);
    ISOBIT_EACH {
      high[i] = magnitude[i] * (-0.5F * magnitude[i]);
      low[i] = multiply_add(magnitude[i], -0.5F * magnitude[i], -high[i]);
    }
    ISOBIT_EACH magnitude[i] *= in_each_lane(magnitude[i], [](float m) { return math::detail::normal_tail_ratio(m); });
    const ScaledExp<kCount> gaussian(high, low);
    ISOBIT_EACH x[i] = at_least(x[i], -0.0F) - scaled(magnitude[i] * gaussian.fraction[i], gaussian.exponent[i]);
  }
};

template <class Function>
ISOBIT_FN Vector apply_library_form(Vector x) {
  return in_each_lane(x, [](float value) { return Function::any(value); });
}

template <class Function, int kCount>
ISOBIT_FN void apply(Vector (&x)[kCount]) {
  if (kScalesAnything || __builtin_expect(are_within(x, Function::kTame), 1)) return Function::quick(x);
  ISOBIT_EACH x[i] = apply_library_form<Function>(x[i]);
}

/// Takes as many groups of kCount vectors as there are from `column` on, and returns where they end.
template <class Function, int kCount>
ISOBIT_FN i64 apply_to_groups(float* out, const float* in, i64 column, i64 columns) {
  for (; column + kCount * kLanes <= columns; column += kCount * kLanes) {
    Vector x[kCount];
    ISOBIT_EACH x[i] = load(in + column + i * kLanes);
    apply<Function>(x);
    ISOBIT_EACH store(out + column + i * kLanes, x[i]);
  }
  return column;
}

template <class Function>
void activation_loop(void* result, const Rows* operands, std::int64_t rows, std::int64_t columns) {
  if (operands[0].stride == columns) {
    columns *= rows;
    rows = 1;
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* in = static_cast<const float*>(operands[0].data) + row * operands[0].stride;
    float* out = static_cast<float*>(result) + row * columns;
    i64 column = columns == 8 * kLanes ? 0 : apply_to_groups<Function, kLongestGroup>(out, in, 0, columns);
    column = apply_to_groups<Function, kLongestGroup - 2>(out, in, column, columns);
    for (; column < columns; column += kLanes) {
      const Part part = part_between(column, columns);
      Vector x[1] = {part.load(in + column)};
      apply<Function>(x);
      // A load that follows a masked store must wait until that has reached the cache.
      column + kLanes <= columns ? store(out + column, x[0]) : part.store(out + column, x[0]);
    }
  }
}

/// Null for the other functions.
inline MapLoop select_activation(ir::Fn fn) {
  switch (fn) {
    case ir::Fn::exp: return activation_loop<Exp>;
    case ir::Fn::sigmoid: return activation_loop<Sigmoid>;
    case ir::Fn::tanh: return activation_loop<Tanh>;
    case ir::Fn::silu: return activation_loop<Silu>;
    case ir::Fn::gelu: return activation_loop<Gelu>;
    default: return nullptr;
  }
}

#undef ISOBIT_EACH

}  // namespace
}  // namespace isobit::cpu
