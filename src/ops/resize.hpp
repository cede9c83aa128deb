// Resampling to another size, one axis after the other.
#pragma once

#include <string>
#include <utility>

#include "ops/value.hpp"

namespace isobit::ops {

enum class Interpolation : std::uint8_t { nearest, linear, cubic };

/// A scale as an exact fraction, so that a position that should be whole or a tie is.
struct Ratio {
  Expr numerator, denominator;
};
/// The simplest fraction that rounds to this float32: 7/10 for 0.7f.
Ratio simplest_ratio(float scale);
/// The same for each element of a float vector that only a run knows. They are measured, which splits the run.
std::vector<Ratio> simplest_ratios(Value scales, const std::string& name);

struct ResizedAxis {
  int axis;
  Expr size;
  Ratio scale;
  /// For Alignment::crop: the scalars between which to sample, as fractions of the input.
  std::optional<std::pair<Value, Value>> region{};
};

/// Gives all axes the smallest, or the largest, of their scales, and the sizes that follow.
void keep_aspect_ratio(Value x, std::vector<ResizedAxis>& axes, bool largest);

struct Resampling {
  /// Where output position i samples the input.
  enum class Alignment : std::uint8_t {
    centres,            // (i + 1/2) / scale - 1/2
    centres_or_first,   // the same, but 0 for an output of size 1
    centres_symmetric,  // the same, shifted to centre an output whose size was rounded
    centres_unshifted,  // (i + 1/2) / scale
    corners,            // i * (input - 1) / (output - 1)
    origins,            // i / scale
    crop,               // evenly over a region; positions outside the input give `outside`
  };
  enum class Rounding : std::uint8_t { half_down, half_up, down, up, up_if_shrinking };

  Interpolation interpolation = Interpolation::nearest;
  Alignment alignment = Alignment::centres;
  Rounding rounding = Rounding::half_down;
  double cubic_coefficient = -0.75;
  /// Widens the filter when shrinking.
  bool antialias = false;
  /// Taps outside the input get no weight, instead of reading the edge.
  bool exclude_outside = false;
  double outside = 0;
};

/// Integers are interpolated in float64, then rounded to even and saturated.
Value resize(Value x, const std::vector<ResizedAxis>& axes, const Resampling& how);

/// The weight of a sample at `distance`, which is not negative, for linear or cubic interpolation.
Value interpolation_weight(Value distance, Interpolation interpolation, double cubic_coefficient);

}  // namespace isobit::ops
