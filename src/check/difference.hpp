// The plain statistics of how two tensors differ, and tolerances as Polygraphy applies them.
#pragma once

#include <array>
#include <optional>

#include "base/tensor.hpp"

namespace isobit::check {

/// Of the finite elements, but for the two counts.
struct Summary {
  double least = 0, greatest = 0, mean = 0, deviation = 0;
  std::int64_t nans = 0, infinities = 0;
};

/// Over all elements, either the absolute differences or those relative to the expected value.
struct Distances {
  double largest = 0, mean = 0, median = 0, quantile = 0;
  Ints largest_at{};
};

struct Tolerance {
  /// `elementwise` fails an element only if it exceeds both bounds. The others fail if the statistic does.
  enum class Statistic : std::uint8_t { elementwise, max, mean, median, quantile };

  double absolute = 0, relative = 0;
  Statistic statistic = Statistic::elementwise;
  double quantile = 0.99;
};

/// Equal infinities do not differ, nor do two NaNs. Any other pair with one of them differs infinitely.
struct Difference {
  /// Each bin is a decade of absolute differences. The first also takes what is smaller, and the last what is larger.
  static constexpr int kLeastDecade = -12;
  static constexpr std::size_t kDecades = 16;

  std::int64_t elements = 0, unequal = 0;
  Summary actual{}, expected{};
  Distances absolute{}, relative{};
  double relative_l2 = 0, cosine = 1;
  /// The smallest number that passes elementwise as both the absolute and the relative tolerance.
  double smallest_tolerance = 0;
  /// Of the unequal elements.
  std::array<std::int64_t, kDecades> histogram{};
  std::int64_t beyond_tolerance = 0;
  bool within_tolerance = true;
};

/// For host tensors of one shape and any types.
Difference difference_of(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {});

/// Every NaN is the same, and the sign of zero counts.
bool have_same_bits(const Tensor& a, const Tensor& b);

}  // namespace isobit::check
