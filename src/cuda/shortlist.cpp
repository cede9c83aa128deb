#include "cuda/shortlist.hpp"

#include <cmath>
#include <set>

namespace isobit::cuda {
namespace {

/// All variants of such a kernel take about the same time.
bool is_as_short_as_its_launch(const Task& task) {
  const schedule::Kernel& kernel = task.kernel;
  const double results = task.estimate(product(kernel.extents));
  if (!kernel.is<schedule::Contraction>()) return !kernel.is<schedule::Attention>() && results <= 1 << 14;
  const double terms =
      task.estimate(kernel.as<schedule::Contraction>().channels * kernel.as<schedule::Contraction>().tap_count());
  return terms <= 512 && results <= 1 << 13;
}

/// Whether a rival may gain enough for the whole plan. `ratio` is its cost over the favourite's, and the first rival
/// has `rank` 1. Fitted to the zoo's timings, this leaves out two fifths of the compilations and loses under 1% of
/// speed.
bool is_worth_compiling(double share, double ratio, double rank) {
  constexpr double kLeastPromise = 0.005;
  return share * std::exp(2 * (1 - ratio)) / (rank * rank) > kLeastPromise;
}

}  // namespace

std::vector<Candidate> shortlist(const Task& task, std::vector<Candidate> candidates, Tune tune, double share,
                                 const std::function<bool(const Candidate&)>& was_chosen) {
  constexpr double kHopeless = 3;
  const bool full = tune == Tune::full;
  if (!full && is_as_short_as_its_launch(task)) return {candidates[0]};
  const double least = candidates[0].cost, margin = full ? kHopeless : 1.4;
  std::vector<Candidate> timed;
  std::vector<Candidate> chosen_before;
  std::set<std::string> families;
  for (Candidate& candidate : candidates) {
    const double ratio = candidate.cost / least;
    // Estimates compare badly across families, so the best of each gets a wider margin.
    const bool leads = families.insert(candidate.name.substr(0, candidate.name.find(' '))).second;
    const bool is_close = leads ? ratio <= 1.2 * margin : ratio <= margin && timed.size() < (full ? 24U : 4U);
    const double rank = leads ? 1 : static_cast<double>(timed.size());
    if (timed.empty() || (is_close && (full || is_worth_compiling(share, ratio, rank)))) {
      timed.push_back(std::move(candidate));
    } else if (ratio <= kHopeless && was_chosen(candidate)) {
      chosen_before.push_back(std::move(candidate));
    }
  }
  timed.insert(timed.end(), chosen_before.begin(), chosen_before.end());
  return timed;
}

}  // namespace isobit::cuda
