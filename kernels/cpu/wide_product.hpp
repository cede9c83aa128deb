// Sums of products of float64, or of 64-bit integers, as balanced trees.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

template <class T>
void grow_trees(const TreeBlock& block) {
  using WideVector __attribute__((vector_size(4 * kLanes))) = T;
  const auto load = [](const T* memory) __attribute__((always_inline)) {
    WideVector x;
    __builtin_memcpy(&x, memory, sizeof x);
    return x;
  };
  constexpr int kLeaf = TreeBlock::kLeaf;
  const i64 rows = block.rows;
  for (i64 column = 0; column < block.columns; column += kLanes / 2) {
    for (i64 leaf = 0; leaf < block.leaves; ++leaf) {
      WideVector b[kLeaf];
      ISOBIT_UNROLL for (int i = 0; i < kLeaf; ++i) b[i] =
          load(static_cast<const T*>(block.b) + (leaf * kLeaf + i) * TreeBlock::kRowPitch + column);
      const int carries = __builtin_ctzll(~(block.earlier_leaves + leaf));
      const T* a = static_cast<const T*>(block.a) + leaf * kLeaf;
      T* subtrees = static_cast<T*>(block.subtrees) + column;
      for (i64 row = 0; row < rows; ++row, a += TreeBlock::kTermPitch, subtrees += TreeBlock::kRowPitch) {
        WideVector sum = ((a[0] * b[0] + a[1] * b[1]) + (a[2] * b[2] + a[3] * b[3])) +
                         ((a[4] * b[4] + a[5] * b[5]) + (a[6] * b[6] + a[7] * b[7]));
        for (int level = 0; level < carries; ++level) sum = load(subtrees + level * TreeBlock::kLevelPitch) + sum;
        __builtin_memcpy(subtrees + carries * TreeBlock::kLevelPitch, &sum, sizeof sum);
      }
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
