// A list whose length depends on data, such as one of detections. One near tie shifts all the entries after it, so
// entries are recognised by their values, wherever they stand.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "reference/array.hpp"

namespace isobit::check {

/// An entry is a slice across one axis. Every array is dense.
class Roster {
 public:
  Roster(reference::Array truth, std::size_t axis);

  /// Takes the result of an implementation with enlarged errors. A float is recognised within `reach` times its
  /// element of `deviation`. The errors of a `mild` one are near enough to honest ones to show what those may do.
  void note(const reference::Array& probe, std::span<const double> deviation, double reach, bool mild);

  /// The positions of the truth's entries that every probe has kept, and that the candidate lacks.
  [[nodiscard]] Ints dropped_by(const reference::Array& candidate, std::span<const double> deviation,
                                double reach) const;
  /// How many of the candidate's entries neither the truth nor a probe has. It is 0 where that proves nothing: for
  /// floats, and if the mild probes still find entries of their own.
  [[nodiscard]] std::int64_t added_by(const reference::Array& candidate) const;

 private:
  reference::Array truth_;
  std::size_t axis_;
  std::vector<bool> is_sure_;
  /// By the hash of each entry of integers that has been seen: whether only one run had it, and that a mild one.
  std::unordered_map<std::uint64_t, bool> is_rare_;
};

}  // namespace isobit::check
