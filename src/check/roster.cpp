#include "check/roster.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/hash.hpp"

namespace isobit::check {
namespace {

using reference::Array;

/// An array as its entries.
class Entries {
 public:
  Entries(const Array& x, std::size_t axis)
      : x_(x),
        count_(x.shape[axis]),
        inner_(x.elements(axis + 1, x.shape.size())),
        width_(x.elements(0, axis) * inner_) {}

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t width() const { return width_; }
  [[nodiscard]] std::int64_t position(std::int64_t entry, std::int64_t k) const {
    return (k / inner_ * count_ + entry) * inner_ + k % inner_;
  }
  [[nodiscard]] double at(std::int64_t entry, std::int64_t k) const {
    const reference::Cell cell = x_.cells[position(entry, k)];
    return is_float(x_.dtype) ? reference::real_of(cell) : static_cast<double>(cell);
  }
  [[nodiscard]] std::uint64_t hash(std::int64_t entry) const {
    std::uint64_t state = 0;
    for (std::int64_t k = 0; k < width_; ++k) state = mix(state, x_.cells[position(entry, k)]);
    return state;
  }
  /// One number for `value(k)` of all of an entry's elements. Unequal weights keep different entries apart.
  template <class Value>
  [[nodiscard]] double project(Value value) const {
    double sum = 0;
    for (std::int64_t k = 0; k < width_; ++k)
      sum += value(k) * (1 + std::fmod(static_cast<double>(k) * std::numbers::phi, 1.0));
    return sum;
  }

 private:
  const Array& x_;
  std::int64_t count_, inner_, width_;
};

}  // namespace

Roster::Roster(Array truth, std::size_t axis)
    : truth_(std::move(truth)), axis_(axis), is_sure_(truth_.shape[axis], true) {
  const Entries entries(truth_, axis_);
  for (std::int64_t i = 0; !is_float(truth_.dtype) && i < entries.count(); ++i) is_rare_[entries.hash(i)] = false;
}

void Roster::note(const Array& probe, std::span<const double> deviation, double reach, bool mild) {
  for (const std::int64_t entry : dropped_by(probe, deviation, reach)) is_sure_[entry] = false;
  const Entries entries(probe, axis_);
  for (std::int64_t i = 0; !is_float(probe.dtype) && i < entries.count(); ++i) {
    const auto [seen, is_new] = is_rare_.try_emplace(entries.hash(i));
    seen->second = is_new && mild;
  }
}

Ints Roster::dropped_by(const Array& candidate, std::span<const double> deviation, double reach) const {
  const Entries ours(truth_, axis_), theirs(candidate, axis_);
  if (ours.width() != theirs.width()) return {};
  std::vector<std::pair<double, std::int64_t>> sorted;
  for (std::int64_t j = 0; j < theirs.count(); ++j) {
    const double key = theirs.project([&](std::int64_t k) { return theirs.at(j, k); });
    if (std::isfinite(key)) sorted.emplace_back(key, j);
  }
  std::ranges::sort(sorted);

  Ints dropped;
  for (std::int64_t i = 0; i < ours.count(); ++i) {
    const auto slack = [&](std::int64_t k) { return deviation.empty() ? 0 : reach * deviation[ours.position(i, k)]; };
    const double key = ours.project([&](std::int64_t k) { return ours.at(i, k); }), margin = ours.project(slack);
    if (!is_sure_[i] || !std::isfinite(key)) continue;
    const auto matches = [&](std::int64_t j) {
      std::int64_t k = 0;
      while (k < ours.width() && std::abs(theirs.at(j, k) - ours.at(i, k)) <= slack(k)) ++k;
      return k == ours.width();
    };
    const auto key_of = &std::pair<double, std::int64_t>::first;
    const auto first = std::ranges::lower_bound(sorted, key - margin, {}, key_of);
    const auto last = std::ranges::upper_bound(sorted, key + margin, {}, key_of);
    if (std::none_of(first, last, [&](const auto& near) { return matches(near.second); })) dropped.push_back(i);
  }
  return dropped;
}

std::int64_t Roster::added_by(const Array& candidate) const {
  if (is_float(truth_.dtype) || std::ranges::any_of(is_rare_, [](const auto& seen) { return seen.second; })) return 0;
  const Entries entries(candidate, axis_);
  std::int64_t added = 0;
  for (std::int64_t i = 0; i < entries.count(); ++i) added += is_rare_.contains(entries.hash(i)) ? 0 : 1;
  return added;
}

}  // namespace isobit::check
