// Windows that slide along the rows of a plane, as those of a pool do when its channels are planes.
#pragma once

#include "cpu/trees.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

/// The tree of each of kLanes windows of kTaps that follow each other. Only `count` elements are there.
template <class Combine, int kTaps, bool kWhole>
ISOBIT_FN Vector fold_adjacent(const float* x, i64 count) {
  if constexpr (kTaps == 1) {
    return kWhole ? load(x) : part_between(0, count).load(x);
  } else {
    constexpr int kHalf = kTaps / 2 * kLanes;
    return pair_up<Combine>(fold_adjacent<Combine, kTaps / 2, kWhole>(x, count),
                            fold_adjacent<Combine, kTaps / 2, kWhole>(x + kHalf, count - kHalf));
  }
}

template <class Combine, int kTaps>
void slide_without_overlap(float* to, const Windows& windows, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; ++row, to += columns) {
    const float* x = windows.data + windows.starts[0][row];
    i64 i = 0;
    for (; i + kLanes <= columns; i += kLanes) store(to + i, fold_adjacent<Combine, kTaps, true>(x + i * kTaps, 0));
    if (i < columns)
      Part(columns - i).store(to + i, fold_adjacent<Combine, kTaps, false>(x + i * kTaps, (columns - i) * kTaps));
  }
}

/// A vector of columns goes through all rows, which share its masks.
template <class Combine, int kStep>
void slide_three(float* to, const Windows& given, i64 rows, i64 columns) {
  const Windows windows = given;
  const Vector absent = splat(windows.absent);
  for (int first = 0; first < columns; first += kLanes) {
    const auto has = [&](int tap, IntVector column) {
      return (column >= static_cast<int>(windows.begin[tap])) & (column < static_cast<int>(windows.end[tap]));
    };
    const IntVector lanes = lane_numbers(), low = first + lanes / 2, high = low + kLanes / 2, is_odd = lanes % 2 != 0;
    // With a step of 2, the first two taps are the even and the odd lanes of the same two loads.
    const Lanes a(kStep == 1 ? has(0, first + lanes) : is_odd ? has(1, low) : has(0, low));
    const Lanes b(kStep == 1 ? has(1, first + lanes) : is_odd ? has(1, high) : has(0, high));
    const Lanes c(kStep == 1 ? has(2, first + lanes) : ~is_odd & has(2, low)), d(~is_odd & has(2, high));
    const Part part = part_between(first, columns);
    const auto line_at = [&](i64 start) __attribute__((always_inline)) {
      if (start == Places::kNowhere) return Combine::of_lanes(Combine::of_lanes(absent, absent), absent);
      const float* x = windows.data + (start + i64{first} * kStep);
      if constexpr (kStep == 1) {
        return Combine::of_lanes(Combine::of_lanes(a.load(x, absent), b.load(x + 1, absent)), c.load(x + 2, absent));
      }
      return Combine::of_lanes(pair_up<Combine>(a.load(x, absent), b.load(x + kLanes, absent)),
                               evens(c.load(x + 2, absent), d.load(x + 2 + kLanes, absent)));
    };
    if (windows.lines == 1) {
      for (i64 row = 0; row < rows; ++row) part.store(to + row * columns + first, line_at(windows.starts[0][row]));
      continue;
    }
    // A window mostly shares lines with the one above it.
    i64 second = Places::kNowhere, third = Places::kNowhere;
    Vector middle = line_at(second), bottom = middle;
    for (i64 row = 0; row < rows; ++row) {
      const i64 start = windows.starts[0][row];
      const Vector top = start == second ? middle : start == third ? bottom : line_at(start);
      second = windows.starts[1][row];
      middle = second == third ? bottom : line_at(second);
      third = windows.starts[2][row];
      bottom = line_at(third);
      part.store(to + row * columns + first, Combine::of_lanes(Combine::of_lanes(top, middle), bottom));
    }
  }
}

inline void slide(float* to, const Windows& windows, std::int64_t rows, std::int64_t columns) {
  const auto select = [&]<class Combine>(Combine) {
    if (windows.taps == 3) return windows.step == 1 ? slide_three<Combine, 1> : slide_three<Combine, 2>;
    return windows.taps == 2   ? slide_without_overlap<Combine, 2>
           : windows.taps == 4 ? slide_without_overlap<Combine, 4>
                               : slide_without_overlap<Combine, 8>;
  };
  (windows.fn == ir::Fn::add ? select(Sum{}) : select(Greatest{}))(to, windows, rows, columns);
}

}  // namespace
}  // namespace isobit::cpu
