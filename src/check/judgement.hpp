// Whether an ensemble explains one tensor of a result.
#pragma once

#include "check/ensemble.hpp"

namespace isobit::check {

enum class Verdict : std::uint8_t { rounding, overflow, wrong };

struct Judgement {
  Verdict verdict = Verdict::rounding;
  /// The error over the allowance, by the L2 or by the worst element, whichever is more. Above 1 it is not rounding.
  /// It leaves out the elements that overflow or near ties explain.
  double score = 0;
  /// Relative L2 errors: the candidate's, and an honest implementation's.
  double error = 0, expected_error = 0;
  /// The smallest errors that would be caught, relative to the tensor's root mean square: in every element, and in one.
  double detectable_everywhere = 0, detectable_once = 0;
  /// They allow for this many elements that may jump at a near tie. In one of the others, a smaller error is caught.
  std::int64_t possible_near_ties = 0;
  double detectable_beside_near_ties = 0;
  /// Elements beyond their allowance, and those of them that overflow or a near tie explains.
  std::int64_t mismatches = 0, overflows = 0, near_ties = 0;
  /// Of a list, such as one of detections: the entries that it lacks, and has too many, where no near tie explains it.
  std::int64_t dropped = 0, added = 0;
  Ints expected_shape{};
  /// No element differs at all.
  bool exact = false;
  /// Each element's error in deviations: infinite where it has no size, and 0 where a near tie explains it.
  std::vector<float> standardised{};
};

/// Past this many deviations, one element alone is a mismatch.
constexpr double kElementLimit = 14;

/// Runs as much of the ensemble as it needs. `candidate` is dense, and holds floats if the target does.
Judgement judge(Ensemble& ensemble, std::size_t target, const Array& candidate, const Progress& progress = {});

/// Sets the smallest errors that would be caught, by the near ties that have been found so far.
void set_limits(const Expectation& expected, Judgement& judgement);

}  // namespace isobit::check
