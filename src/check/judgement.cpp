#include "check/judgement.hpp"

#include <limits>
#include <utility>

namespace isobit::check {
namespace {

using reference::real_of;

/// The most that the root mean square of the standardised errors may be in a tensor of many independent elements,
/// and what is added for each unit by which that of honest results varies. docs/check.md says how these were set.
constexpr double kL2Limit = 2.5;
constexpr double kL2LimitPerVariation = 5;
/// The variation of the magnitude of one normal variable.
constexpr double kVariationOfOne = 0.76;
/// A run that overflows has no ensemble of its own, so it is matched with this many times the allowance.
constexpr double kOverflowSlack = 4;
/// A near tie explains an error of at most this many times the largest jump that a probe made.
constexpr double kJumpSlack = 4;

constexpr float kInfinite = std::numeric_limits<float>::infinity();

double l2_limit(const Expectation& expected) {
  const double least =
      kVariationOfOne / std::sqrt(static_cast<double>(std::max<std::int64_t>(expected.truth.elements(), 1)));
  return kL2Limit + kL2LimitPerVariation * std::clamp(expected.variation, least, 1.0);
}

/// How far an honest implementation may move each of the floats that it ranks.
std::vector<double> slack_of(const Expectation& keys) {
  std::vector<double> slack(keys.deviation.size());
  // Two keys that change places share the allowance of one element.
  for (std::size_t i = 0; i < slack.size(); ++i)
    slack[i] = keys.near_tie[i] ? kJumpSlack * keys.largest_jump : kElementLimit / 2 * keys.deviation[i];
  return slack;
}

/// One candidate, element by element. Positions are those of the truth.
class Comparison {
 public:
  Comparison(const Ensemble& ensemble, std::size_t target, const Array& candidate)
      : ensemble_(ensemble), expected_(ensemble[target]), floats_(is_float(expected_.truth.dtype)) {
    const Array& truth = expected_.truth;
    values_ = candidate;
    if (candidate.shape == truth.shape) return;
    // Only the part that both have can be compared.
    values_ = copy_of(truth);
    for_each_common(truth, candidate, [&](std::int64_t i, std::int64_t j) { values_.cells[i] = candidate.cells[j]; });
  }

  [[nodiscard]] bool is_rounded_truth() const {
    return all_of([&](std::int64_t i) {
      return is_same(i) || (floats_ && std::abs(value(i) - truth(i)) <= 0.501 * expected_.format.ulp(truth(i)));
    });
  }

  [[nodiscard]] Judgement standardise() const {
    Judgement result{.expected_shape = expected_.truth.shape,
                     .exact = all_of([&](std::int64_t i) { return is_same(i); })};
    result.standardised.resize(count());
    for (std::int64_t i = 0; i < count(); ++i) {
      result.standardised[i] = static_cast<float>(standardised(i));
      result.mismatches += result.standardised[i] > kElementLimit ? 1 : 0;
    }
    if (floats_) describe(result);
    rescore(result);
    return result;
  }

  void excuse_overflows(const std::vector<const Array*>& overflowed, Judgement& result) const {
    if (floats_) {
      result.overflows +=
          excuse(result, [&](std::int64_t i) { return expected_.fragile[i] && !std::isfinite(value(i)); });
    }
    for (const Array* run : overflowed) {
      if (run->shape != expected_.truth.shape) continue;
      result.overflows += excuse(result, [&](std::int64_t i) {
        if (!floats_) return run->cells[i] == values_.cells[i];
        const double other = real_of(run->cells[i]);
        const double allowance = kElementLimit * expected_.deviation[i];
        if (!std::isfinite(value(i))) return !(std::abs(other - truth(i)) <= allowance);
        const double distance = std::abs(value(i) - other);
        return distance <= kOverflowSlack * std::max(allowance, expected_.format.ulp(other)) &&
               distance < std::abs(value(i) - truth(i)) / 2;
      });
    }
  }

  void excuse_near_ties(Judgement& result) const {
    std::optional<RankTest> ranks;
    if (expected_.ranking) {
      const Expectation& keys = ensemble_[expected_.keys];
      ranks.emplace(*expected_.ranking, ensemble_.finished(), keys.truth, slack_of(keys), values_);
    }
    result.near_ties += excuse(result, [&](std::int64_t i) {
      if (!expected_.near_tie[i]) return false;
      if (ranks) return ranks->allows(i, expected_.truth.cells[i]);
      const double reach = kJumpSlack * expected_.largest_jump;
      if (floats_) return std::abs(value(i) - truth(i)) <= reach;
      const auto integer = static_cast<double>(values_.cells[i]);
      return integer >= expected_.lowest && integer <= expected_.highest &&
             std::abs(integer - static_cast<double>(expected_.truth.cells[i])) <= reach;
    });
  }

  /// The root mean square of the standardised errors that are not mismatches in their own right, over its limit.
  [[nodiscard]] double background(const Judgement& result) const {
    double sum = 0;
    for (const double error : result.standardised) sum += std::pow(std::min(error, kElementLimit), 2);
    return std::sqrt(sum / static_cast<double>(std::max<std::int64_t>(count(), 1))) / l2_limit(expected_);
  }

 private:
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] double value(std::int64_t i) const { return real_of(values_.cells[i]); }
  [[nodiscard]] double truth(std::int64_t i) const { return real_of(expected_.truth.cells[i]); }
  [[nodiscard]] bool is_same(std::int64_t i) const {
    if (!floats_) return values_.cells[i] == expected_.truth.cells[i];
    return value(i) == truth(i) || (std::isnan(value(i)) && std::isnan(truth(i)));
  }
  template <class Test>
  [[nodiscard]] bool all_of(Test test) const {
    std::int64_t i = 0;
    while (i < count() && test(i)) ++i;
    return i == count();
  }

  [[nodiscard]] double standardised(std::int64_t i) const {
    if (is_same(i)) return 0;
    if (!floats_) return ensemble_.starts_from_nan() ? 0 : kInfinite;
    if (std::isfinite(truth(i)))
      return std::isfinite(value(i)) ? std::abs(value(i) - truth(i)) / expected_.deviation[i] : kInfinite;
    if (expected_.fragile[i]) return 0;
    if (std::isnan(truth(i))) return ensemble_.starts_from_non_finite() || !std::isfinite(value(i)) ? 0 : kInfinite;
    // Where results are clamped, the largest number follows an infinity.
    return ensemble_.starts_from_non_finite() && std::copysign(1.0, truth(i)) * value(i) >= expected_.format.largest
               ? 0
               : kInfinite;
  }

  void describe(Judgement& result) const {
    double power = 0, error = 0, variance = 0;
    for (std::int64_t i = 0; i < count(); ++i) {
      if (!std::isfinite(truth(i))) continue;
      const double deviation = expected_.deviation[i];
      power += truth(i) * truth(i);
      error += std::isfinite(value(i)) ? (value(i) - truth(i)) * (value(i) - truth(i)) : HUGE_VAL;
      variance += deviation * deviation;
    }
    if (power == 0) return;
    result.error = std::sqrt(error / power);
    result.expected_error = std::sqrt(variance / power);
    set_limits(expected_, result);
  }

  void rescore(Judgement& result) const {
    double sum = 0, peak = 0;
    for (const double error : result.standardised) {
      sum += error * error;
      peak = std::max(peak, error);
    }
    const double l2 = std::sqrt(sum / static_cast<double>(std::max<std::int64_t>(count(), 1)));
    result.score = std::max(l2 / l2_limit(expected_), peak / kElementLimit);
  }

  /// Clears the errors that are too large to be typical and that `explains` holds for, and counts them.
  template <class Test>
  std::int64_t excuse(Judgement& result, Test explains) const {
    std::int64_t excused = 0;
    for (std::int64_t i = 0; i < count(); ++i) {
      if (result.standardised[i] <= 2 * kL2Limit || !explains(i)) continue;
      result.standardised[i] = 0;
      ++excused;
    }
    if (excused != 0) rescore(result);
    return excused;
  }

  const Ensemble& ensemble_;
  const Expectation& expected_;
  bool floats_;
  Array values_;
  std::int64_t count_ = expected_.truth.elements();
};

std::int64_t unexplained(const Judgement& result) {
  return std::ranges::count_if(result.standardised, [](float error) { return error > kElementLimit; });
}

/// Whether near ties change the number of elements, as they do that of detections, by as much as the candidate does.
bool explains_size(const Expectation& expected, const Array& candidate) {
  const std::int64_t range = expected.most - expected.fewest;
  return candidate.shape == expected.truth.shape || (range != 0 && candidate.elements() >= expected.fewest - range &&
                                                     candidate.elements() <= expected.most + range);
}

/// Looks for the entries of a list that no near tie takes away or brings in. True if there are none.
bool explains_entries(const Expectation& expected, const Array& candidate, Judgement& result) {
  if (!expected.roster) return true;
  result.dropped = std::ssize(expected.roster->dropped_by(candidate, expected.deviation, Ensemble::kProbeReach));
  result.added = expected.roster->added_by(candidate);
  return result.dropped + result.added == 0;
}

}  // namespace

void set_limits(const Expectation& expected, Judgement& judgement) {
  double power = 0, terms = 0, widest = 0, precision = 0, precision_beside_ties = 0;
  judgement.possible_near_ties = 0;
  for (std::size_t i = 0; i < expected.deviation.size(); ++i) {
    const double truth = real_of(expected.truth.cells[i]), deviation = expected.deviation[i];
    if (!std::isfinite(truth)) continue;
    terms += 1;
    power += truth * truth;
    widest = std::max(widest, deviation);
    precision += 1 / (deviation * deviation);
    precision_beside_ties += expected.near_tie[i] ? 0 : 1 / (deviation * deviation);
    judgement.possible_near_ties += expected.near_tie[i] ? 1 : 0;
  }
  if (power == 0) return;
  const double size = std::sqrt(power / terms), jump = kJumpSlack * expected.largest_jump;
  const auto everywhere = [&](double sum) { return l2_limit(expected) * std::sqrt(terms / sum); };
  // An error in every element is caught by the others alone, or once it is too large for a near tie.
  judgement.detectable_everywhere =
      std::min(everywhere(precision_beside_ties), std::max(everywhere(precision), jump)) / size;
  judgement.detectable_beside_near_ties = kElementLimit * widest / size;
  judgement.detectable_once = std::max(judgement.detectable_beside_near_ties, jump / size);
}

Judgement judge(Ensemble& ensemble, std::size_t target, const Array& candidate, const Progress& progress) {
  const IeeeMode ieee;
  const Expectation& expected = ensemble[target];
  const Ints& shape = expected.truth.shape;
  const auto misshapen = [&] {
    return Judgement{.verdict = Verdict::wrong, .score = HUGE_VAL, .expected_shape = shape};
  };
  const bool decides = ensemble.has_decisions();
  if (candidate.shape.size() != shape.size() || (candidate.shape != shape && !decides)) return misshapen();

  const Comparison comparison(ensemble, target, candidate);
  if (is_float(expected.truth.dtype) && !comparison.is_rounded_truth()) ensemble.find_deviations(progress);
  Judgement result = comparison.standardise();
  const auto is_explained = [&] { return result.score <= 1 && explains_size(expected, candidate); };
  if (result.score <= 1 && candidate.shape == shape) return result;

  const std::vector<float> unexcused = result.standardised;
  std::vector<const Array*> overflowed;
  for (const Arrays& run : ensemble.overflowed()) overflowed.push_back(&run[target]);
  comparison.excuse_overflows(overflowed, result);
  comparison.excuse_near_ties(result);
  // Without decisions only a kink, such as a ReLU's, can hide an error from the ensemble, and only in a few elements.
  for (std::int64_t before = -1; !is_explained() && (decides || comparison.background(result) < 1);) {
    if (std::exchange(before, unexplained(result)) == unexplained(result) || !ensemble.probe(progress)) break;
    comparison.excuse_near_ties(result);
  }
  // With too few probes, an entry may seem surer than it is.
  const bool is_settled = result.overflows != 0 || (result.score > 1 && candidate.shape == shape);
  bool has_its_entries = is_settled || explains_entries(expected, candidate, result);
  while (!has_its_entries && is_explained() && ensemble.probe(progress))
    has_its_entries = explains_entries(expected, candidate, result);
  if (!has_its_entries || !explains_size(expected, candidate)) {
    Judgement wrong = misshapen();
    wrong.dropped = result.dropped;
    wrong.added = result.added;
    return wrong;
  }
  if (candidate.shape != shape) result.near_ties += std::abs(candidate.elements() - expected.truth.elements());
  result.exact = false;
  result.verdict = result.score > 1 ? Verdict::wrong : result.overflows != 0 ? Verdict::overflow : Verdict::rounding;
  if (result.verdict == Verdict::overflow) result.standardised = unexcused;
  return result;
}

}  // namespace isobit::check
