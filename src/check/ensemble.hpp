// The float64 values of a region's targets, and what honest implementations may make of them.
#pragma once

#include <map>
#include <optional>

#include "base/thread_pool.hpp"
#include "check/noise.hpp"
#include "check/ranking.hpp"
#include "check/region.hpp"
#include "check/roster.hpp"
#include "check/trace.hpp"

namespace isobit::check {

using Progress = std::function<void(std::string_view stage, int done, int total)>;

/// The tensors that a region starts from.
struct Given {
  Array value;
  /// False for a runner's inner tensor, whose consumers may have read it before it was rounded.
  bool exact = true;
};

/// What is known about one target. The vectors have an entry for each element.
struct Expectation {
  Array truth;
  Format format;
  /// The standard deviation of an honest result, were every decision taken as the truth takes it.
  std::vector<double> deviation{};
  /// Where rounding can turn a finite value into one that is not, or the other way round.
  std::vector<bool> fragile{};
  /// How much the L2 errors of honest results vary, relative to their mean.
  double variation = 0;

  /// Where probes found the value to jump, the largest such jump, and the fewest and most elements that they gave.
  std::vector<bool> near_tie{};
  double largest_jump = 0;
  std::int64_t fewest = 0, most = 0;
  /// Of integers: the range of the values that took part in a jump.
  double lowest = HUGE_VAL, highest = -HUGE_VAL;

  /// Of indices that rank floats. The floats are then a target too, the one numbered `keys`.
  std::optional<Ranking> ranking{};
  std::size_t keys = 0;
  /// Of a list whose length the region finds.
  std::optional<Roster> roster{};
};

/// A tensor whose true values do not fit its format.
struct Excess {
  ir::Id id;
  double peak;
};

class Ensemble {
 public:
  static constexpr int kRuns = 16;
  /// How many deviations the largest errors of probes move a float without making it jump.
  static constexpr double kProbeReach = 40;

  /// Computes the truth. A `trace` follows every run; without one, products of given tensors are computed only once.
  Ensemble(const Storage& storage, ThreadPool& pool, reference::Interpreter start, Region region,
           std::map<ir::Id, Given> given, Trace* trace = nullptr);

  [[nodiscard]] const Expectation& operator[](std::size_t target) const { return expectations_[target]; }
  /// The interpreter after the truth's run, which knows the sizes that the region finds.
  [[nodiscard]] const reference::Interpreter& finished() const { return finished_; }
  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] const std::vector<Excess>& excesses() const { return excesses_; }
  /// Whether any given value is not finite, or a runner's inner tensor has a NaN. Implementations differ in what they
  /// make of those.
  [[nodiscard]] bool starts_from_non_finite() const { return non_finite_; }
  [[nodiscard]] bool starts_from_nan() const { return nan_; }
  [[nodiscard]] bool has_decisions() const;
  /// Whether the model has decisions, and probes have moved a target by taking them otherwise.
  [[nodiscard]] bool has_near_ties() const;

  /// Runs the noisy implementations, once. Until then a deviation is that of one rounding.
  void find_deviations(const Progress& progress = {});
  /// Runs more implementations with enlarged errors and their own decisions, to find near ties. False if enough ran.
  bool probe(const Progress& progress = {});
  /// If rounding errors reach a decision before the target, probes until there proves to be no near tie, or enough
  /// ran. It needs a trace.
  void find_near_ties(std::size_t target, const Progress& progress = {});
  /// The targets in implementations that let tensors overflow, for each of the usual ways to do so.
  const std::vector<Arrays>& overflowed();

 private:
  struct Run {
    Arrays values{};  // empty if the run failed
    Trace::Errors errors{};
    double gain = 1;
  };

  void find_truth();
  [[nodiscard]] std::optional<std::size_t> found_axis(ir::Id id) const;
  void expect_an_end(std::int64_t steps_in_bodies) const;
  [[nodiscard]] bool can_reuse(ir::Id product) const;
  [[nodiscard]] Run run(const Noise& noise, const Region& region) const;
  void run_all(int first, int count, bool is_probe, const Progress& progress,
               const std::function<void(const Run&)>& take);

  const Storage& storage_;
  ThreadPool& pool_;
  reference::Interpreter start_, finished_;
  Region region_;
  std::map<ir::Id, Given> given_;
  Trace* trace_;

  std::vector<Expectation> expectations_;
  /// True values that the noisy runs start from: decisions, and the products that they do not compute again.
  std::map<ir::Id, Array> kept_;
  /// Of products, in float32.
  std::map<ir::Id, Tensor> spreads_;
  std::vector<Excess> excesses_;
  std::vector<Arrays> overflowed_;
  bool non_finite_ = false, nan_ = false, has_deviations_ = false;
  int probes_ = 0;
  std::int64_t steps_in_bodies_ = 0;
};

/// Calls `visit(position in a, position in b)` for each index that lies inside both dense arrays, which have one rank.
void for_each_common(const Array& a, const Array& b, const std::function<void(std::int64_t, std::int64_t)>& visit);

}  // namespace isobit::check
