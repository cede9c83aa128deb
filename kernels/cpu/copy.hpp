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
  } else {
    for (i64 row = 0; row < rows; ++row, to += to_steps.row, from += from_steps.row) {
#pragma GCC unroll 4
      for (i64 i = 0; i < columns; ++i) to[i * to_steps.column] = from[i * from_steps.column];
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
