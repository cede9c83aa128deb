// Running sums of float32 down the columns of a matrix, in the order that ir::ScanOrder gives.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

inline void sum_run(const ScanRun& given) {
  const ScanRun run = given;
  const auto sum = [&]<int kVectors>(i64 column, Part last) __attribute__((always_inline)) {
    const auto read = [&](const float* row, int v) {
      return kVectors > 1 ? load(row + column + v * kLanes) : last.load(row + column);
    };
    const auto write = [&](float* row, int v, Vector x) {
      kVectors > 1 ? store(row + column + v * kLanes, x) : last.store(row + column, x);
    };
    Vector terms[kVectors];
    ISOBIT_UNROLL for (Vector& total : terms) total = splat(-0.0F);
    for (i64 row = 0; row < run.rows; ++row) {
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        terms[v] += read(run.x + row * run.stride, v);
        write(run.result + row * run.stride, v,
              read(run.tiles, v) + (read(run.groups, v) + (read(run.runs, v) + terms[v])));
      }
    }
    ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) write(run.runs, v, read(run.runs, v) + terms[v]);
  };
  i64 column = 0;
  for (; column + 4 * kLanes <= run.columns; column += 4 * kLanes) sum.operator()<4>(column, Part(kLanes));
  for (; column < run.columns; column += kLanes) sum.operator()<1>(column, part_between(column, run.columns));
}

}  // namespace
}  // namespace isobit::cpu
