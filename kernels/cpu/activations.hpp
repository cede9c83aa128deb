// The commonest functions of float32, arranged for AVX-512. They take the maths library's steps, and a test holds
// them to its bits for every input.
//
// A compiler's loop over the library's forms takes twice as long: it waits for each step of one vector, where these
// advance several, and it does not know that one instruction scales by a power of two.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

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

#ifndef __AVX512F__

struct Exp {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    for (Vector& vector : x) vector = in_each_lane(vector, [](float value) { return math::exp(value); });
  }
};

/// For arguments whose result is a normal number, or NaN.
struct TameExp {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    for (Vector& vector : x) {
      vector = in_each_lane(vector, [](float value) {
        const auto power = math::detail::scaled_exp(value);
        return power.fraction * math::float_from_bits((static_cast<math::u32>(power.exponent) + 127) << 23U);
      });
    }
  }
};

inline MapLoop select_activation(ir::Fn /*fn*/) { return nullptr; }

#else

// The masked forms, because g++ 12 warns of the undefined operand in the plain ones.
constexpr __mmask16 kAllLanes = 0xffff;
ISOBIT_FN Vector at_least(Vector x, float bound) { return _mm512_maskz_max_ps(kAllLanes, splat(bound), x); }
ISOBIT_FN Vector at_most(Vector x, float bound) { return _mm512_maskz_min_ps(kAllLanes, splat(bound), x); }
ISOBIT_FN Vector scaled(Vector x, Vector exponent) { return _mm512_maskz_scalef_ps(kAllLanes, x, exponent); }
ISOBIT_FN Vector negative_magnitude(Vector x) { return _mm512_or_ps(x, splat(-0.0F)); }

/// As `scaled`, for a fraction from 1/2 to 2. An underflow is slow on Intel's cores, and masked scores all
/// end in one. So a tiny result is found as a count of the least subnormal, which is what its bits are.
ISOBIT_FN Vector scaled_without_underflow(Vector fraction, Vector exponent) {
  const __mmask16 tiny = _mm512_cmp_ps_mask(exponent, splat(-125), _CMP_LT_OQ);
  const Vector result = scaled(fraction, _mm512_mask_add_ps(exponent, tiny, exponent, splat(149)));
  return _mm512_castsi512_ps(_mm512_mask_cvtps_epi32(_mm512_castps_si512(result), tiny, result));
}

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

struct Exp {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    ISOBIT_EACH x[i] = at_most(at_least(x[i], -kExpLimit), kExpLimit);
    const ScaledExp<kCount> power(x);
    ISOBIT_EACH x[i] = scaled_without_underflow(power.fraction[i], power.exponent[i]);
  }
};

struct TameExp {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    const ScaledExp<kCount> power(x);
    ISOBIT_EACH x[i] = scaled(power.fraction[i], power.exponent[i]);
  }
};

struct Sigmoid {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    Vector decay[kCount];
    ISOBIT_EACH decay[i] = negative_magnitude(x[i]);
    Exp::apply(decay);
    ISOBIT_EACH x[i] = (x[i] < 0 ? decay[i] : splat(1)) / (1 + decay[i]);
  }
};

struct Silu {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    Vector argument[kCount];
    ISOBIT_EACH argument[i] = at_least(negative_magnitude(x[i]), -kExpLimit);
    const ScaledExp<kCount> decay(argument);
    ISOBIT_EACH {
      const __mmask16 negative = _mm512_cmp_ps_mask(x[i], Vector{}, _CMP_LT_OQ);
      const Vector quotient = _mm512_mask_mul_ps(x[i], negative, argument[i], decay.fraction[i]) /
                              (1 + scaled(decay.fraction[i], decay.exponent[i]));
      x[i] = _mm512_mask_scalef_ps(quotient, negative, quotient, decay.exponent[i]);
    }
  }
};

struct Tanh {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    Vector magnitude[kCount];
    Vector doubled[kCount];
    ISOBIT_EACH magnitude[i] = at_most(_mm512_abs_ps(x[i]), 20);
    ISOBIT_EACH doubled[i] = 2 * magnitude[i];
    const ScaledExp<kCount> growth(doubled);
    ISOBIT_EACH {
      const Vector square = magnitude[i] * magnitude[i];
      const Vector series = in_each_lane(square, [](float s) { return math::detail::tanh_series(s); });
      const Vector near_zero = multiply_add(magnitude[i] * square, series, magnitude[i]);
      const Vector near_one = 1 - 2 / (scaled(growth.fraction[i], growth.exponent[i]) + 1);
      x[i] = _mm512_or_ps(magnitude[i] < 0.625F ? near_zero : near_one, _mm512_and_ps(x[i], splat(-0.0F)));
    }
  }
};

struct Gelu {
  template <int kCount>
  ISOBIT_FN void apply(Vector (&x)[kCount]) {
    constexpr float kLimit = 15;
    Vector magnitude[kCount];
    Vector high[kCount];
    Vector low[kCount];
    ISOBIT_EACH magnitude[i] = at_most(_mm512_abs_ps(x[i]), kLimit);
    ISOBIT_EACH {
      high[i] = magnitude[i] * (-0.5F * magnitude[i]);
      low[i] = multiply_add(magnitude[i], -0.5F * magnitude[i], -high[i]);
    }
    ISOBIT_EACH magnitude[i] *= in_each_lane(magnitude[i], [](float m) { return math::detail::normal_tail_ratio(m); });
    const ScaledExp<kCount> gaussian(high, low);
    ISOBIT_EACH x[i] = at_least(x[i], -0.0F) - scaled(magnitude[i] * gaussian.fraction[i], gaussian.exponent[i]);
  }
};

/// Takes as many groups of kCount vectors as there are from `column` on, and returns where they end.
template <class Function, int kCount>
ISOBIT_FN i64 apply_to_groups(float* out, const float* in, i64 column, i64 columns) {
  for (; column + kCount * kLanes <= columns; column += kCount * kLanes) {
    Vector x[kCount];
    ISOBIT_EACH x[i] = load(in + column + i * kLanes);
    Function::apply(x);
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
    i64 column = columns == 8 * kLanes ? 0 : apply_to_groups<Function, 6>(out, in, 0, columns);
    column = apply_to_groups<Function, 4>(out, in, column, columns);
    for (; column < columns; column += kLanes) {
      const Part part = part_between(column, columns);
      Vector x[1] = {part.load(in + column)};
      Function::apply(x);
      part.store(out + column, x[0]);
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

#endif
#undef ISOBIT_EACH

}  // namespace
}  // namespace isobit::cpu
