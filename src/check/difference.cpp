#include "check/difference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/text.hpp"
#include "check/picture.hpp"

namespace isobit::check {
namespace {

using Statistic = Tolerance::Statistic;

/// What Polygraphy divides by where the expected value is 0.
constexpr double kInPlaceOfZero = 0x1p-52;

Summary summarise(const Tensor& tensor) {
  Summary summary{.least = HUGE_VAL, .greatest = -HUGE_VAL};
  double count = 0, squares = 0;
  for (std::int64_t i = 0, elements = tensor.elements(); i < elements; ++i) {
    const double value = real_at(tensor, i);
    if (!std::isfinite(value)) {
      ++(std::isnan(value) ? summary.nans : summary.infinities);
      continue;
    }
    summary.least = std::min(summary.least, value);
    summary.greatest = std::max(summary.greatest, value);
    const double step = value - summary.mean;
    summary.mean += step / ++count;
    squares += step * (value - summary.mean);
  }
  if (count == 0) return {.nans = summary.nans, .infinities = summary.infinities};
  summary.deviation = std::sqrt(squares / count);
  return summary;
}

/// Interpolates as NumPy does.
double quantile_of(std::vector<double>& values, double share) {
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = values.begin() + static_cast<std::ptrdiff_t>(place);
  std::ranges::nth_element(values, below);
  if (place == std::floor(place) || std::isinf(*below)) return *below;
  return *below + (place - std::floor(place)) * (*std::min_element(below + 1, values.end()) - *below);
}

Distances summarise(std::vector<double> values, const Ints& shape, double share) {
  if (values.empty()) return {};
  const auto largest = std::ranges::max_element(values);
  Distances distances{.largest = *largest,
                      .mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size()),
                      .largest_at = index_of(largest - values.begin(), shape)};
  distances.median = quantile_of(values, 0.5);
  distances.quantile = quantile_of(values, share);
  return distances;
}

double statistic_of(const Distances& distances, Statistic statistic) {
  switch (statistic) {
    case Statistic::mean: return distances.mean;
    case Statistic::median: return distances.median;
    case Statistic::quantile: return distances.quantile;
    default: return distances.largest;
  }
}

double distance_at(const Tensor& a, const Tensor& b, std::int64_t i) {
  const double x = real_at(a, i), y = real_at(b, i);
  // Large integers that differ may be one float64.
  if (x == y) return is_float(a.dtype) || is_float(b.dtype) || integer_at(a, i) == integer_at(b, i) ? 0 : 1;
  if (std::isnan(x) && std::isnan(y)) return 0;
  return std::isnan(x - y) ? HUGE_VAL : std::abs(x - y);
}

}  // namespace

Difference difference_of(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance) {
  invariant(actual.shape == expected.shape, "tensors of different shapes are compared");
  Difference result{.elements = actual.elements(), .actual = summarise(actual), .expected = summarise(expected)};
  std::vector<double> absolute(result.elements), relative(result.elements);
  double product = 0, actual_power = 0, expected_power = 0, error = 0;
  for (std::int64_t i = 0; i < result.elements; ++i) {
    const double x = real_at(actual, i), y = real_at(expected, i);
    if (std::isfinite(x) && std::isfinite(y)) product += x * y, actual_power += x * x, expected_power += y * y;
    const double distance = absolute[i] = distance_at(actual, expected, i);
    if (distance == 0) continue;
    relative[i] = std::isinf(distance) ? distance : distance / (y != 0 ? std::abs(y) : kInPlaceOfZero);
    error += distance * distance;
    ++result.unequal;
    result.smallest_tolerance = std::max(result.smallest_tolerance, std::min(distance, relative[i]));
    result.beyond_tolerance += distance > tolerance.absolute && relative[i] > tolerance.relative ? 1 : 0;
    const double decade = std::floor(std::log10(distance)) - Difference::kLeastDecade;
    ++result.histogram.at(static_cast<std::size_t>(std::clamp<double>(decade, 0, Difference::kDecades - 1)));
  }
  if (result.unequal != 0) {
    result.relative_l2 = std::sqrt(error / expected_power);
    result.cosine = product == 0 ? 0 : product / std::sqrt(actual_power) / std::sqrt(expected_power);
  }
  result.absolute = summarise(std::move(absolute), actual.shape, tolerance.quantile);
  result.relative = summarise(std::move(relative), actual.shape, tolerance.quantile);
  result.within_tolerance = tolerance.statistic == Statistic::elementwise
                                ? result.beyond_tolerance == 0
                                : statistic_of(result.absolute, tolerance.statistic) <= tolerance.absolute ||
                                      statistic_of(result.relative, tolerance.statistic) <= tolerance.relative;
  return result;
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  const std::size_t size = size_of(a.dtype);
  for (std::int64_t i = 0, count = a.elements(); i < count; ++i) {
    if (std::memcmp(a.as<char>() + i * size, b.as<char>() + i * size, size) == 0) continue;
    if (!std::isnan(real_at(a, i)) || !std::isnan(real_at(b, i))) return false;
  }
  return true;
}

}  // namespace isobit::check
