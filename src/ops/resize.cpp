#include "ops/resize.hpp"

#include <cmath>
#include <utility>

#include "base/errors.hpp"
#include "ops/elementwise.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

using Alignment = Resampling::Alignment;
using Rounding = Resampling::Rounding;

/// The float64 input position of each output position. Most are one division of two exact integers.
Value source_positions(Builder& builder, const ResizedAxis& target, const Expr& input, Alignment alignment) {
  const Value i = cast(iota(builder, target.size), DType::f64);
  const auto& [up, down] = target.scale;
  const Value centres = (i * (2 * down) + (down - up)) / (2 * up);
  const Expr steps = max(target.size - 1, 1);
  switch (alignment) {
    case Alignment::centres: return centres;
    case Alignment::centres_or_first: return centres * is_positive(target.size - 1);
    case Alignment::centres_symmetric:
      return (i * (2 * down) + (down - up + input * up - target.size * down)) / (2 * up);
    case Alignment::centres_unshifted:
      // An axis that turns out to keep its size must stay in place, as one that is known to does.
      return (i * (2 * down) + down * is_positive(max(up - down, down - up))) / (2 * up);
    case Alignment::corners: return i * (input - 1) / steps;
    case Alignment::origins: return i * down / up;
    case Alignment::crop: break;
  }
  if (!target.region) reject("cropping needs a region");
  const Value start = cast(target.region->first, DType::f64);
  const Value length = cast(target.region->second, DType::f64) - start;
  const Value step = select(equal(full(builder, DType::i64, {}, target.size), 1), 0.5, i);
  return step * length * (input - 1) / steps + start * (input - 1);
}

/// The factor by which nearest-neighbour resampling just repeats each element, if it does.
std::optional<std::int64_t> whole_factor(const ResizedAxis& target, const Expr& input, const Resampling& how) {
  const bool to_closest = how.rounding == Rounding::half_down || how.rounding == Rounding::half_up;
  const bool rounds_down = how.rounding == Rounding::down || how.rounding == Rounding::up_if_shrinking;
  const bool repeats =
      how.alignment <= Alignment::centres_symmetric ? to_closest : how.alignment == Alignment::origins && rounds_down;
  const Expr factor = floordiv(target.scale.numerator, target.scale.denominator);
  const bool whole = factor * target.scale.denominator == target.scale.numerator && factor * input == target.size;
  return repeats && whole ? factor.constant() : std::nullopt;
}

/// A gather clamps an index at the end, but would wrap a negative one.
Value index_at(Value position) { return cast(maximum(position, 0), DType::i64); }

Value nearest(Value position, Rounding rounding, const Ratio& scale) {
  if (rounding == Rounding::up_if_shrinking) {
    const Expr shrinks = is_positive(scale.denominator - scale.numerator);
    if (shrinks.constant()) return nearest(position, shrinks == 1 ? Rounding::up : Rounding::down, scale);
    return select(full(position.builder(), DType::boolean, {}, shrinks), map(Fn::ceil, {position}), floor(position));
  }
  if (rounding == Rounding::half_down) return map(Fn::ceil, {position - 0.5});
  if (rounding == Rounding::half_up) return floor(position + 0.5);
  return map(rounding == Rounding::down ? Fn::floor : Fn::ceil, {position});
}

Value interpolate(Value x, const ResizedAxis& target, Value position, const Resampling& how) {
  const int axis = target.axis;
  const int support = how.interpolation == Interpolation::linear ? 1 : 2;
  const auto& [up, down] = target.scale;
  const Expr radius = how.antialias ? max(ceildiv(down * support, up), support) : support;
  const Value taps = unsqueeze(floor(position), {1}) + cast(iota(x.builder(), 2 * radius) - (radius - 1), DType::f64);
  Value distance = abs(taps - unsqueeze(position, {1}));
  if (how.antialias) distance = distance * min(up, down) / down;
  Value weights = interpolation_weight(distance, how.interpolation, how.cubic_coefficient);
  if (how.exclude_outside) weights = select(less_equal(0, taps) & less(taps, x.size(axis)), weights, 0);
  if (how.antialias || how.exclude_outside) weights = weights / sum(weights, {1});
  weights = with_trailing_axes(cast(weights, x.dtype()), x.rank() - 1 - axis);

  // A tap without weight adds -0, which changes nothing: an axis that turns out to keep its size keeps its values.
  const auto term = [&](Value tap, Value weight) {
    return select(equal(weight, 0), -0.0, take(x, index_at(tap), axis) * weight);
  };
  if (how.antialias) return squeeze(sum(term(taps, weights), {axis + 1}), {axis + 1});
  Values terms;
  for (int tap = 0; tap < 2 * support; ++tap) terms.push_back(term(pick(taps, 1, tap), pick(weights, 1, tap)));
  return fold(Fn::add, terms);
}

Value resize_axis(Value x, const ResizedAxis& target, const Resampling& how) {
  const Expr& input = x.size(target.axis);
  const bool copies = how.interpolation == Interpolation::nearest;
  if (target.size == input && target.scale.numerator == target.scale.denominator && !target.region) return x;
  if (const std::optional<std::int64_t> factor = copies ? whole_factor(target, input, how) : std::nullopt)
    return repeat_each(x, target.axis, *factor);
  const Value position = source_positions(x.builder(), target, input, how.alignment);
  return copies ? take(x, index_at(nearest(position, how.rounding, target.scale)), target.axis)
                : interpolate(x, target, position, how);
}

}  // namespace

Ratio simplest_ratio(float scale) {
  if (!(scale >= 0x1p-20F && scale <= 0x1p20F)) reject("the scale {} is not a usable positive number", scale);
  // The convergents of the continued fraction.
  std::int64_t top = 1, bottom = 0, top_before = 0, bottom_before = 1;
  for (double rest = scale;; rest = 1 / (rest - std::floor(rest))) {
    const auto whole = static_cast<std::int64_t>(rest);
    top_before = std::exchange(top, whole * top + top_before);
    bottom_before = std::exchange(bottom, whole * bottom + bottom_before);
    if (static_cast<float>(static_cast<double>(top) / static_cast<double>(bottom)) == scale) return {top, bottom};
  }
}

std::vector<Ratio> simplest_ratios(Value scales, const std::string& name) {
  // The terms of convergents grow at least as Fibonacci's numbers do, so this many reach float32's precision.
  constexpr int kMostConvergents = 24;
  constexpr Bounds kTerms{1, 1 << 27};
  Builder& builder = scales.builder();
  const KeepFloat32 inside(builder);
  const Value wanted = cast(scales, DType::f32);
  const Value zero = full(builder, DType::f64, scales.shape(), 0);
  Value top = zero + 1, bottom = zero, top_before = zero, bottom_before = top;
  Value numerators = zero, denominators = zero;
  Value rest = cast(wanted, DType::f64);
  for (int i = 0; i < kMostConvergents; ++i) {
    const Value whole = floor(rest);
    top_before = std::exchange(top, whole * top + top_before);
    bottom_before = std::exchange(bottom, whole * bottom + bottom_before);
    const Value is_first_fit = equal(denominators, 0) & equal(cast(top / bottom, DType::f32), wanted);
    numerators = select(is_first_fit, top, numerators);
    denominators = select(is_first_fit, bottom, denominators);
    rest = 1 / (rest - whole);
  }
  std::vector<Ratio> ratios;
  for (std::int64_t i = 0; i < in_range(scales.fixed_size(0), 0, ir::kHighestRank, "the number of scales"); ++i) {
    const auto term = [&](Value terms, std::string_view which) {
      return builder.measure(cast(pick(terms, 0, i), DType::i64).id(), format("the {} of {}[{}]", which, name, i),
                             kTerms);
    };
    ratios.push_back({term(numerators, "numerator"), term(denominators, "denominator")});
  }
  return ratios;
}

void keep_aspect_ratio(Value x, std::vector<ResizedAxis>& axes, bool largest) {
  if (axes.empty()) return;
  Ratio chosen = axes[0].scale;
  for (const ResizedAxis& target : axes) {
    const Expr excess = target.scale.numerator * chosen.denominator - chosen.numerator * target.scale.denominator;
    const Expr better = is_positive(largest ? excess : -excess);
    chosen = {max(better * target.scale.numerator, (1 - better) * chosen.numerator),
              max(better * target.scale.denominator, (1 - better) * chosen.denominator)};
  }
  for (ResizedAxis& target : axes) {
    target.scale = chosen;
    target.size = floordiv(2 * x.size(target.axis) * chosen.numerator + chosen.denominator, 2 * chosen.denominator);
  }
}

Value interpolation_weight(Value distance, Interpolation interpolation, double cubic_coefficient) {
  if (interpolation == Interpolation::linear) return maximum(1 - distance, 0);
  const double a = cubic_coefficient;
  const Value near = (distance * (a + 2) - (a + 3)) * distance * distance + 1;
  const Value far = (((distance - 5) * distance + 8) * distance - 4) * a;
  return select(less(distance, 1), near, select(less(distance, 2), far, 0));
}

Value resize(Value x, const std::vector<ResizedAxis>& axes, const Resampling& how) {
  const auto all_axes = [&](Value y) {
    for (const ResizedAxis& target : axes) y = resize_axis(y, target, how);
    for (const ResizedAxis& target : axes) {
      if (how.alignment != Alignment::crop) break;
      const Expr& input = x.size(target.axis);
      const Value position =
          with_trailing_axes(source_positions(x.builder(), target, input, how.alignment), x.rank() - 1 - target.axis);
      y = select(less(position, 0) | less(input - 1, position), how.outside, y);
    }
    return y;
  };
  if (how.interpolation == Interpolation::nearest) return all_axes(x);
  if (!is_float(x.dtype())) return cast(map(Fn::round, {all_axes(cast(x, DType::f64))}), x.dtype());
  return rounded_once(x, [&](Value v) {
    // Where every axis is known to keep its size, the result still has the precision and the zeros of a sum.
    const Value y = all_axes(v);
    if (y.id() != v.id()) return y;
    return how.antialias ? y * 1 + 0 : y * 1;
  });
}

}  // namespace isobit::ops
