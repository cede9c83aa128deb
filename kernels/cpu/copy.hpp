// Copies between planes of float32, and gathers.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

/// Up to kLanes rows and columns.
ISOBIT_FN void transpose_square(float* to, i64 to_stride, const float* from, i64 from_stride, i64 rows, i64 columns) {
  const Part along_row = part_between(0, columns), along_column = part_between(0, rows);
  Vector x[kLanes];
  ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = i < rows ? along_row.load(from + i * from_stride) : Vector{};
  // Each round rotates the bits of an element's position by one.
  ISOBIT_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vector y[kLanes];
    ISOBIT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      y[i] = evens(x[2 * i], x[2 * i + 1]);
      y[i + kLanes / 2] = odds(x[2 * i], x[2 * i + 1]);
    }
    ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = y[i];
  }
  ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i < columns) along_column.store(to + i * to_stride, x[i]);
  }
}

/// to[column * to_stride + row] = from[row * from_stride + column]. It follows the lines of the side whose lines lie
/// further apart, so that the processor fetches those ahead.
inline void transpose(float* to, i64 to_stride, const float* from, i64 from_stride, i64 rows, i64 columns) {
  const bool follows_rows = from_stride >= to_stride;
  for (i64 outer = 0; outer < (follows_rows ? rows : columns); outer += kLanes) {
    for (i64 inner = 0; inner < (follows_rows ? columns : rows); inner += kLanes) {
      const i64 row = follows_rows ? outer : inner, column = follows_rows ? inner : outer;
      transpose_square(to + column * to_stride + row, to_stride, from + row * from_stride + column, from_stride,
                       rows - row, columns - column);
    }
  }
}

/// Makes pixels of three planes, as of an image's colours.
inline void interleave_three(float* to, const float* from, i64 from_stride, i64 columns) {
  for (i64 column = 0; column < columns; column += kLanes) {
    const Part part = part_between(column, columns);
    const Vector x[3] = {part.load(from + column), part.load(from + from_stride + column),
                         part.load(from + 2 * from_stride + column)};
    ISOBIT_UNROLL for (int i = 0; i < 3; ++i) {
      const IntVector place = lane_numbers() + i * kLanes, pixel = place / 3, plane = place % 3;
      const Vector y = plane == 0 ? shuffled(x[0], pixel) : plane == 1 ? shuffled(x[1], pixel) : shuffled(x[2], pixel);
      part_between(3 * column + i * kLanes, 3 * columns).store(to + 3 * column + i * kLanes, y);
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
  } else if (rows == 3 && to_steps.row == 1 && to_steps.column == 3 && from_steps.column == 1) {
    interleave_three(to, from, from_steps.row, columns);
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

#endif

inline void wrap_indices(std::int64_t* offsets, const Wrapping& wrapping, std::int64_t rows, std::int64_t columns) {
  const i64 size = wrapping.size, stride = wrapping.stride;
  const auto wrapped = [=](i64 index) {
    return math::max(math::min(index < 0 ? index + size : index, size - 1), i64{0});
  };
  if (wrapping.indices.stride == columns && (wrapping.earlier.data == nullptr || wrapping.earlier.stride == columns)) {
    columns *= rows;
    rows = 1;
  }
  for (i64 row = 0; row < rows; ++row, offsets += columns) {
    const auto* indices = static_cast<const std::int64_t*>(wrapping.indices.data) + row * wrapping.indices.stride;
    if (wrapping.earlier.data == nullptr) {
      for (i64 i = 0; i < columns; ++i) offsets[i] = wrapped(indices[i]) * stride;
    } else {
      const auto* earlier = static_cast<const std::int64_t*>(wrapping.earlier.data) + row * wrapping.earlier.stride;
      for (i64 i = 0; i < columns; ++i) offsets[i] = wrapped(indices[i]) * stride + earlier[i];
    }
  }
}

inline void plan_gather(GatherPlan* plans, const std::int64_t* offsets, std::int64_t columns) {
  using Kind = GatherPlan::Kind;
  for (; columns > 0; columns -= kLanes, offsets += kLanes, ++plans) {
    const i64 count = columns < kLanes ? columns : kLanes;
    i64 least = INT64_MAX, most = Places::kNowhere, absent = kLanes - count;
    for (i64 i = 0; i < count; ++i) {
      const i64 offset = offsets[i];
      absent += offset == Places::kNowhere ? 1 : 0;
      least = offset != Places::kNowhere && offset < least ? offset : least;
      most = offset > most ? offset : most;
    }
    plans->least = least;
    plans->span = static_cast<int>(absent);
    plans->kind = absent == kLanes ? Kind::nowhere : Kind::far;
    if (absent == kLanes || most - least >= 2 * kLanes) continue;
    bool is_adjacent = true;
    for (int i = 0; i < kLanes; ++i) {
      plans->picks[i] =
          static_cast<std::int8_t>(i >= count || offsets[i] == Places::kNowhere ? -1 : offsets[i] - least);
      is_adjacent &= i >= count || plans->picks[i] == i;
    }
    plans->span = static_cast<int>(most - least + 1);
    plans->kind = is_adjacent ? Kind::adjacent : Kind::near;
  }
}

inline void gather_plane(float* to, const float* from, Places places, const GatherPlan* plans, std::int64_t rows,
                         std::int64_t columns) {
  using Kind = GatherPlan::Kind;
  for (i64 first = 0; first < columns; first += kLanes, ++plans) {
    const Part part = part_between(first, columns);
    const i64 least = plans->least;
    const auto for_each_row = [&](auto read) __attribute__((always_inline)) {
      for (i64 row = 0; row < rows; ++row) {
        const i64 start = places.starts[row];
        part.store(to + row * columns + first, start == Places::kNowhere ? Vector{} : read(start));
      }
    };
    const std::int64_t* offsets = places.offsets + first;
    if (plans->kind == Kind::nowhere) {
      for_each_row([](i64) { return Vector{}; });
    } else if (plans->kind == Kind::adjacent) {
      for_each_row([&](i64 start) { return part.load(from + (start + least)); });
#ifdef __AVX2__
    } else if (plans->kind == Kind::near) {
      IntVector picks{};
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): -1 is meant
      for (int i = 0; i < kLanes; ++i) picks[i] = plans->picks[i];
      const Part low = part_between(0, plans->span), high = part_between(kLanes, plans->span);
      for_each_row([&](i64 start) {
        const float* x = from + (start + least);
        return picks < 0 ? Vector{} : picked(low.load(x), high.load(x + kLanes), picks);
      });
#endif
    } else {
      const i64 count = columns - first < kLanes ? columns - first : kLanes;
      const bool is_whole = plans->kind == Kind::far && plans->span == 0;
      for (i64 row = 0; row < rows; ++row) {
        const i64 start = places.starts[row];
        float* __restrict y = to + row * columns + first;
        if (is_whole && start != Places::kNowhere) {
          ISOBIT_UNROLL for (int i = 0; i < kLanes; ++i) y[i] = from[start + offsets[i]];
          continue;
        }
        for (i64 i = 0; i < count; ++i)
          y[i] = start == Places::kNowhere || offsets[i] == Places::kNowhere ? 0 : from[start + offsets[i]];
      }
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
