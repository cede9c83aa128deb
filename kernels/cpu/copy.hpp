// Copies between planes of float32.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

/// to[column * to_stride + row] = from[row * from_stride + column]
inline void transpose(float* to, i64 to_stride, const float* from, i64 from_stride, i64 rows, i64 columns) {
  for (i64 row = 0; row < rows; row += kLanes) {
    for (i64 column = 0; column < columns; column += kLanes) {
      const Part along_row = part_between(column, columns);
      Vector x[kLanes];
      ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) {
        x[i] = row + i < rows ? along_row.load(from + (row + i) * from_stride + column) : Vector{};
      }
      // Each round rotates the bits of an element's position by one.
      ISOBIT_UNROLL for (int round = 1; round < kLanes; round *= 2) {
        Vector y[kLanes];
        ISOBIT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
          y[i] = evens(x[2 * i], x[2 * i + 1]);
          y[i + kLanes / 2] = odds(x[2 * i], x[2 * i + 1]);
        }
        ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = y[i];
      }
      const Part along_column = part_between(row, rows);
      ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (column + i < columns) along_column.store(to + (column + i) * to_stride + row, x[i]);
      }
    }
  }
}

inline void copy_plane(float* to, Steps to_steps, const float* from, Steps from_steps, std::int64_t rows,
                       std::int64_t columns) {
  constexpr i64 kNarrowest = kLanes / 4;
  if (to_steps.column == 1 && from_steps.column == 1) {
    const Part last(columns % kLanes);
    const i64 whole = columns / kLanes * kLanes;
    for (i64 row = 0; row < rows; ++row, to += to_steps.row, from += from_steps.row) {
      for (i64 i = 0; i < whole; i += kLanes) store(to + i, load(from + i));
      if (whole < columns) last.store(to + whole, last.load(from + whole));
    }
  } else if (rows >= kNarrowest && columns >= kNarrowest && to_steps.row == 1 && from_steps.column == 1) {
    transpose(to, to_steps.column, from, from_steps.row, rows, columns);
  } else if (rows >= kNarrowest && columns >= kNarrowest && to_steps.column == 1 && from_steps.row == 1) {
    transpose(to, to_steps.row, from, from_steps.column, columns, rows);
  } else if (columns >= kNarrowest && to_steps.column == 1 && from_steps.column == 2) {
    for (i64 i = 0, end = 2 * columns - 1; i < columns; i += kLanes) {
      const Part low = part_between(2 * i, end), high = part_between(2 * i + kLanes, end),
                 part = part_between(i, columns);
      for (i64 row = 0; row < rows; ++row) {
        const float* x = from + row * from_steps.row + 2 * i;
        part.store(to + row * to_steps.row + i, evens(low.load(x), high.load(x + kLanes)));
      }
    }
  } else {
    for (i64 row = 0; row < rows; ++row, to += to_steps.row, from += from_steps.row) {
#pragma GCC unroll 4
      for (i64 i = 0; i < columns; ++i) to[i * to_steps.column] = from[i * from_steps.column];
    }
  }
}

#ifdef __AVX2__

/// Lane i is lane picks[i] of a followed by b.
ISOBIT_FN Vector picked(Vector a, Vector b, IntVector picks) {
#ifdef __AVX512F__
  return _mm512_permutex2var_ps(a, __m512i(picks), b);
#else
  return picks < kLanes ? Vector(_mm256_permutevar8x32_ps(a, __m256i(picks)))
                        : Vector(_mm256_permutevar8x32_ps(b, __m256i(picks)));
#endif
}

/// Gathers up to a vector of columns by shuffling, if they lie within two vectors, as in a resize or a channel shuffle.
inline bool gather_near(float* to, i64 to_stride, const float* from, Places places, i64 rows, i64 columns) {
  i64 least = INT64_MAX, most = Places::kNowhere;
  for (i64 i = 0; i < columns; ++i) {
    const i64 offset = places.offsets[i];
    least = offset != Places::kNowhere && offset < least ? offset : least;
    most = offset > most ? offset : most;
    if (most != Places::kNowhere && most - least >= 2 * kLanes) return false;
  }
  if (most == Places::kNowhere) return true;
  IntVector picks{};
  bool has_gaps = false;
  for (i64 i = 0; i < columns; ++i) {
    has_gaps = has_gaps || places.offsets[i] == Places::kNowhere;
    picks[i] = places.offsets[i] == Places::kNowhere ? -1 : static_cast<int>(places.offsets[i] - least);
  }
  const Part low = part_between(least, most + 1), high = part_between(least + kLanes, most + 1), part(columns);
  for (i64 row = 0; row < rows; ++row, to += to_stride) {
    if (places.starts[row] == Places::kNowhere) continue;
    const float* x = from + (places.starts[row] + least);
    const Vector values = picked(low.load(x), high.load(x + kLanes), picks);
    part.store(to, has_gaps ? (picks < 0 ? part.load(to) : values) : values);
  }
  return true;
}

#endif

inline void gather_plane(float* to, const float* from, Places places, std::int64_t rows, std::int64_t columns) {
  for (i64 first = 0; first < columns; first += kLanes) {
    const i64 end = first + kLanes < columns ? first + kLanes : columns;
#ifdef __AVX2__
    if (gather_near(to + first, columns, from, {places.starts, places.offsets + first}, rows, end - first)) continue;
#endif
    const std::int64_t* offsets = places.offsets + first;
    bool is_whole = end - first == kLanes;
    for (i64 i = first; i < end; ++i) is_whole = is_whole && places.offsets[i] != Places::kNowhere;
    for (i64 row = 0; row < rows; ++row) {
      const i64 start = places.starts[row];
      if (start == Places::kNowhere) continue;
      float* __restrict y = to + row * columns + first;
      if (is_whole) {
        ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) y[i] = from[start + offsets[i]];
        continue;
      }
      for (i64 i = 0; i < end - first; ++i) {
        if (offsets[i] != Places::kNowhere) y[i] = from[start + offsets[i]];
      }
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
