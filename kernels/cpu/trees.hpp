// Balanced trees over adjacent positions, along the rows of a tile or down its columns.
#pragma once

#include <type_traits>

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

// Combining a value with kNeutral keeps its bits, so it can fill a tree up to any size.
#define ISOBIT_COMBINER(Name, scalar, vector, neutral)               \
  struct Name {                                                      \
    static constexpr float kNeutral = neutral;                       \
    template <class T>                                               \
    ISOBIT_FN T of(T a, T b) {                                       \
      return math::scalar(a, b);                                     \
    }                                                                \
    ISOBIT_FN Vector of_lanes(Vector a, Vector b) { return vector; } \
  };
ISOBIT_COMBINER(Sum, add, a + b, -0.0F)
ISOBIT_COMBINER(Product, mul, (a * b), 1.0F)
ISOBIT_COMBINER(Least, min, minimum(a, b), __builtin_inff())
ISOBIT_COMBINER(Greatest, max, maximum(a, b), -__builtin_inff())
#undef ISOBIT_COMBINER

/// One level of the tree over the lanes of a and then b.
template <class Combine>
ISOBIT_FN Vector pair_up(Vector a, Vector b) {
  return Combine::of_lanes(evens(a, b), odds(a, b));
}

/// The lanes of the result are whole subtrees, in order. `scratch` has room for count / 2 + kLanes values.
template <class Combine>
ISOBIT_FN Vector fold_to_vector(const float* values, i64 count, float* scratch) {
  const Vector neutral = splat(Combine::kNeutral);
  const auto at = [&](i64 i) __attribute__((always_inline)) {
    return part_between(i, count).load(values + (i < count ? i : 0), neutral);
  };
  while (count > 2 * kLanes) {
    i64 done = 0;
    i64 i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes, done += kLanes) {
      store(scratch + done,
            pair_up<Combine>(pair_up<Combine>(load(values + i), load(values + i + kLanes)),
                             pair_up<Combine>(load(values + i + 2 * kLanes), load(values + i + 3 * kLanes))));
    }
    if (i < count) {
      store(scratch + done, pair_up<Combine>(pair_up<Combine>(at(i), at(i + kLanes)),
                                             pair_up<Combine>(at(i + 2 * kLanes), at(i + 3 * kLanes))));
      done += kLanes;
    }
    values = scratch;
    count = done;
  }
  return count > kLanes ? pair_up<Combine>(at(0), at(kLanes)) : at(0);
}

/// Lane i of the result is the tree over the lanes of vectors[i], for i below `count`. It overwrites the vectors.
template <class Combine>
ISOBIT_FN Vector fold_each(Vector (&vectors)[kLanes], i64 count) {
  for (int width = kLanes; width > 1; width /= 2, count = (count + 1) / 2) {
    for (i64 i = 0; i < count; i += 2)
      vectors[i / 2] = pair_up<Combine>(vectors[i], vectors[i + 1 < count ? i + 1 : i]);
  }
  return vectors[0];
}

template <class T, class Combine>
void fold_rows(void* results, Rows terms, std::int64_t rows, std::int64_t columns, void* scratch) {
  auto* out = static_cast<T*>(results);
  const auto* in = static_cast<const T*>(terms.data);
  auto* partial = static_cast<T*>(scratch);
  if constexpr (std::is_same_v<T, float>) {
    for (i64 first = 0; first < rows; first += kLanes) {
      const i64 count = rows - first < kLanes ? rows - first : kLanes;
      Vector vectors[kLanes];
      for (i64 i = 0; i < count; ++i)
        vectors[i] = fold_to_vector<Combine>(in + (first + i) * terms.stride, columns, partial);
      Part(count).store(out + first, fold_each<Combine>(vectors, count));
    }
  } else {
    for (i64 row = 0; row < rows; ++row) {
      const T* values = in + row * terms.stride;
      for (i64 count = columns; count > 1; count = (count + 1) / 2, values = partial) {
        for (i64 i = 0; i < count / 2; ++i) partial[i] = Combine::of(values[2 * i], values[2 * i + 1]);
        if (count % 2 != 0) partial[count / 2] = values[count - 1];
      }
      out[row] = values[0];
    }
  }
}

/// Two levels of the tree at a time.
template <class T, class Combine>
void fold_columns(void* results, Rows terms, std::int64_t rows, std::int64_t columns, void* scratch) {
  const auto* in = static_cast<const T*>(terms.data);
  for (i64 stride = terms.stride, next = 0; next != 1; rows = next, stride = columns) {
    next = (rows + 3) / 4;
    auto* level = static_cast<T*>(next == 1 ? results : scratch);
    for (i64 row = 0; row < rows; row += 4) {
      const T* x = in + row * stride;
      T* out = level + row / 4 * columns;
      const auto write = [&](auto subtree) __attribute__((always_inline)) {
#pragma omp simd
        for (i64 i = 0; i < columns; ++i) out[i] = subtree(x + i);
      };
      const auto pair = [&](const T* y) __attribute__((always_inline)) { return Combine::of(y[0], y[stride]); };
      switch (rows - row) {
        case 1: write([](const T* y) { return *y; }); break;
        case 2: write(pair); break;
        case 3: write([&](const T* y) { return Combine::of(pair(y), y[2 * stride]); }); break;
        default: write([&](const T* y) { return Combine::of(pair(y), pair(y + 2 * stride)); });
      }
    }
    in = level;
  }
}

template <class Combine>
void merge_tiles(float* result, const Rows* operands, std::int64_t count, std::int64_t rows, std::int64_t columns) {
  const auto merge = [&]<int kVectors>(i64 row, i64 column, Part last) __attribute__((always_inline)) {
    Vector totals[kVectors];
    ISOBIT_UNROLL for (Vector& total : totals) total = splat(Combine::kNeutral);
    for (i64 i = 0; i < count; ++i) {
      const float* x = static_cast<const float*>(operands[i].data) + row * operands[i].stride + column;
      ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] =
          Combine::of_lanes(totals[v], kVectors > 1 ? load(x + v * kLanes) : last.load(x));
    }
    float* y = result + row * columns + column;
    ISOBIT_UNROLL for (int v = 0; v < kVectors; ++v) kVectors > 1 ? store(y + v * kLanes, totals[v])
                                                                  : last.store(y, totals[v]);
  };
  for (i64 row = 0; row < rows; ++row) {
    i64 column = 0;
    for (; column + 4 * kLanes <= columns; column += 4 * kLanes)
      merge.template operator()<4>(row, column, Part(kLanes));
    for (; column < columns; column += kLanes) merge.template operator()<1>(row, column, part_between(column, columns));
  }
}

template <class T>
TreeLoop select_tree(ir::Fn fn, bool along_rows) {
  const auto loop = [&]<class Combine>(Combine) -> TreeLoop {
    return along_rows ? fold_rows<T, Combine> : fold_columns<T, Combine>;
  };
  if (fn == ir::Fn::add) return loop(Sum{});
  if (fn == ir::Fn::mul) return loop(Product{});
  return fn == ir::Fn::min ? loop(Least{}) : loop(Greatest{});
}

}  // namespace
}  // namespace isobit::cpu
