#include "check/trace.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "check/numerics.hpp"
#include "ir/builder.hpp"

namespace isobit::check {
namespace {

using ir::Fn;
using ir::Id;
using ir::Op;

constexpr std::int64_t kSampleSize = 1024;
/// A sum cancels if it is this many times smaller than its terms.
constexpr double kCancellation = 8;
constexpr double kLeastShare = 0.01;

/// An attention mask's large negative numbers vanish in the softmax, and their errors with them.
bool counts(double truth) { return std::isfinite(truth) && truth > -9999; }

double mean_squared_difference(const std::vector<double>& a, const std::vector<double>& b,
                               const std::vector<double>& truth) {
  if (a.size() != truth.size() || truth.empty()) return 0;
  double sum = 0;
  for (std::size_t i = 0; i < truth.size(); ++i) {
    if (counts(truth[i]) && std::isfinite(a[i] - b[i])) sum += (a[i] - b[i]) * (a[i] - b[i]);
  }
  return sum / static_cast<double>(truth.size());
}

double ratio(double a, double b) { return b > 0 ? a / b : 0; }

/// Whether a node's error follows from its operands' absolute errors, rather than from their relative ones.
bool is_additive(const ir::Node& node) {
  if (node.op != Op::map) return !is_product(node) && !ir::is_composite(node.op);
  return node.fn == Fn::add || node.fn == Fn::sub || node.fn == Fn::min || node.fn == Fn::max || node.fn == Fn::select;
}

}  // namespace

std::vector<double> Trace::sample(const reference::Array& x) {
  const std::int64_t count = is_float(x.dtype) && x.cells != nullptr ? x.elements() : 0;
  std::vector<double> values(std::min(count, kSampleSize));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    auto rest = count > kSampleSize ? static_cast<std::int64_t>(mix(1, i) % count) : i;
    const reference::Cell* cell = x.cells;
    for (std::size_t axis = x.shape.size(); axis-- > 0; rest /= x.shape[axis])
      cell += rest % x.shape[axis] * x.strides[axis];
    values[i] = reference::real_of(*cell);
  }
  return values;
}

Trace::Errors Trace::no_errors() const {
  return {std::vector<double>(graph_.nodes.size()), std::vector<double>(graph_.nodes.size())};
}

void Trace::measure(Id id, const std::vector<double>& before, const reference::Array& after, Errors& errors) const {
  const std::vector<double> values = sample(after);
  errors.total[id] = mean_squared_difference(values, truth_[id], truth_[id]);
  errors.own[id] = before.empty() ? 0 : mean_squared_difference(values, before, truth_[id]);
}

void Trace::add(const Errors& errors) {
  ++runs_;
  for (Id id = 0; id < graph_.size(); ++id) {
    sums_.total[id] += errors.total[id];
    sums_.own[id] += errors.own[id];
  }
}

double Trace::power(Id id) const {
  return mean_squared_difference(truth_[id], std::vector<double>(truth_[id].size()), truth_[id]);
}

double Trace::expected_error(Id id) const { return std::sqrt(ratio(variance(id), power(id))); }

double Trace::error_of(Id id, const reference::Array& x) const {
  return std::sqrt(ratio(mean_squared_difference(sample(x), truth_[id], truth_[id]), power(id)));
}

double Trace::cancellation(Id id) const {
  const ir::Node& node = graph_[id];
  if (!node.is(Fn::add) && !node.is(Fn::sub)) return 0;
  const double shrinks = std::sqrt(ratio(std::min(power(node.inputs[0]), power(node.inputs[1])), power(id)));
  return shrinks >= kCancellation ? shrinks : 0;
}

/// The node itself, and the nearest ones before it that round.
std::vector<int> Trace::sources(Id id) const {
  std::vector<int> origins{graph_[id].origin};
  std::set<Id> seen;
  for (std::vector<Id> pending = graph_[id].inputs; !pending.empty();) {
    const ir::Node& node = graph_[pending.back()];
    const bool rounds = sums_.own[pending.back()] > 0;
    const bool is_new = seen.insert(pending.back()).second;
    pending.pop_back();
    if (!is_new || node.inputs.empty() || !is_float(node.dtype)) continue;
    if (node.origin >= 0 && std::ranges::count(origins, node.origin) == 0) origins.push_back(node.origin);
    if (!rounds) pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
  }
  return origins;
}

// Each node keeps the part of its share that its own rounding explains, and hands the rest back to its operands.
std::vector<Contribution> Trace::contributions(const std::vector<Id>& outputs) const {
  std::vector<double> shares(graph_.nodes.size());
  double all = 0;
  for (const Id id : outputs) all += ratio(variance(id), power(id));
  for (const Id id : outputs) shares[id] += ratio(ratio(variance(id), power(id)), all);

  std::map<int, Contribution> by_origin;
  std::vector<int> reader(graph_.nodes.size(), -1);  // weights and inputs are charged to the node that reads them
  for (Id id = graph_.size() - 1; id >= 0; --id) {
    const ir::Node& node = graph_[id];
    if (shares[id] == 0) continue;
    const bool is_data = graph_[ir::base_of(graph_, id)].inputs.empty();
    const int origin = is_data ? reader[id] : node.origin;
    const auto weight = [&](Id input) {
      return is_additive(node) ? variance(input) : ratio(variance(input), power(input));
    };
    double inherited = 0;
    for (const Id input : node.inputs) inherited += weight(input);
    const double kept = shares[id] * (inherited > 0 ? std::min(ratio(sums_.own[id], sums_.total[id]), 1.0) : 1);
    for (const Id input : node.inputs) {
      shares[input] += (shares[id] - kept) * ratio(weight(input), inherited);
      reader[input] = origin;
    }
    if (origin < 0) continue;
    Contribution& entry = by_origin.try_emplace(origin, Contribution{origin, 0, 0, {origin}}).first->second;
    if (const double factor = cancellation(id); factor > entry.cancellation) {
      entry = {origin, shares[id], factor, sources(id)};
    } else if (entry.cancellation == 0) {
      entry.share += kept;
    }
  }
  std::vector<Contribution> ranked;
  for (auto& [origin, entry] : by_origin) {
    if (entry.share >= kLeastShare) ranked.push_back(std::move(entry));
  }
  std::ranges::stable_sort(ranked, std::greater(), &Contribution::share);
  return ranked;
}

}  // namespace isobit::check
