#include "check/chain.hpp"

namespace isobit::check {
namespace {

/// A sum's terms count as equal if they differ by less than this share of the result's last place.
constexpr double kEqualTerms = 1.0 / 16;

bool is_whole(double x) { return x == std::trunc(x); }

}  // namespace

void Chain::take(double term) {
  const double before = value_;
  value_ = multiplies_ ? before * term : before + term;
  const bool is_count = is_whole(before) && is_whole(term) && format_.ulp(value_) <= 1;
  if (is_count || value_ == before || !std::isfinite(value_)) return;
  // Equal terms are rounded the same way time after time, in one chain or in equal blocks, so their errors add up.
  const double grain = kEqualTerms * format_.ulp(value_);
  double& drift = drifts_[multiplies_ ? term : grain * std::round(term / grain)];
  const double error = multiplies_ ? 1 : std::max(std::abs(value_), std::abs(term));
  variance_ += error * (2 * drift + error);
  drift += error;
}

double Chain::spread() const {
  return format_.relative_error() * std::sqrt(variance_) * (multiplies_ ? std::abs(value_) : 1);
}

}  // namespace isobit::check
