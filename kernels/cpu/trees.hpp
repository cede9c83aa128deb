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

/// The tree over kSpan vectors, of which the first kCount are there, the last of them in part.
template <class Combine, int kSpan, int kCount>
ISOBIT_FN Vector fold_vectors(const float* values, Part last) {
  if constexpr (kCount <= 0) {
    return splat(Combine::kNeutral);
  } else if constexpr (kSpan == 1) {
    return kCount == 1 ? last.load(values, splat(Combine::kNeutral)) : load(values);
  } else {
    return pair_up<Combine>(fold_vectors<Combine, kSpan / 2, kCount>(values, last),
                            fold_vectors<Combine, kSpan / 2, kCount - kSpan / 2>(values + kSpan / 2 * kLanes, last));
  }
}

/// Lane i of the result is the tree over the lanes of vectors[i], for i below `count`. It overwrites the vectors.
template <class Combine>
ISOBIT_FN Vector fold_each(Vector (&vectors)[kLanes], i64 count) {
  if (count == kLanes)
    return fold_vectors<Combine, kLanes, kLanes + 1>(reinterpret_cast<const float*>(vectors), Part(0));
  for (int width = kLanes; width > 1; width /= 2, count = (count + 1) / 2) {
    for (i64 i = 0; i < count; i += 2)
      vectors[i / 2] = pair_up<Combine>(vectors[i], vectors[i + 1 < count ? i + 1 : i]);
  }
  return vectors[0];
}

/// Short rows are folded in registers.
constexpr int kMostFoldedVectors = 12;

/// As fold_to_vector, for each of `rows` rows of at most kCount vectors.
template <class Combine, int kCount = kMostFoldedVectors>
ISOBIT_FN void fold_short_rows(Vector* folded, const float* values, i64 stride, i64 rows, i64 columns) {
  if constexpr (kCount > 1) {
    if (columns <= i64{kCount - 1} * kLanes)
      return fold_short_rows<Combine, kCount - 1>(folded, values, stride, rows, columns);
  }
  constexpr int kSpan = kCount == 1 ? 1 : 2 << (31 - __builtin_clz(kCount - 1 + (kCount == 1)));
  const Part last(columns - i64{kCount - 1} * kLanes);
  for (i64 row = 0; row < rows; ++row) folded[row] = fold_vectors<Combine, kSpan, kCount>(values + row * stride, last);
}

/// For minima and maxima, whose order does not matter.
template <class Combine>
ISOBIT_FN Vector fold_in_any_order(const float* values, i64 count) {
  const Vector neutral = splat(Combine::kNeutral);
  Vector totals[4] = {neutral, neutral, neutral, neutral};
  i64 i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    ISOBIT_UNROLL for (int v = 0; v < 4; ++v) totals[v] = Combine::of_lanes(totals[v], load(values + i + v * kLanes));
  }
  Vector total =
      i == 0 ? neutral
             : Combine::of_lanes(Combine::of_lanes(totals[0], totals[1]), Combine::of_lanes(totals[2], totals[3]));
  for (; i < count; i += kLanes) total = Combine::of_lanes(total, part_between(i, count).load(values + i, neutral));
  return total;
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
      const float* values = in + first * terms.stride;
      if constexpr (std::is_same_v<Combine, Least> || std::is_same_v<Combine, Greatest>) {
        for (i64 i = 0; i < count; ++i) vectors[i] = fold_in_any_order<Combine>(values + i * terms.stride, columns);
      } else if (columns <= i64{kMostFoldedVectors} * kLanes) {
        fold_short_rows<Combine>(vectors, values, terms.stride, count, columns);
      } else {
        for (i64 i = 0; i < count; ++i)
          vectors[i] = fold_to_vector<Combine>(values + i * terms.stride, columns, partial);
      }
      Part(count).store(out + first, fold_each<Combine>(vectors, count));
    }
  } else if constexpr (std::is_integral_v<T>) {
    for (i64 row = 0; row < rows; ++row, in += terms.stride) {
      T total = in[columns - 1];
      for (i64 i = 0; i < columns - 1; ++i) total = Combine::of(total, in[i]);
      out[row] = total;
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

ISOBIT_FN bool has_nan_or(Vector x, float wanted) {
#ifdef __AVX512F__
  return _kortestz_mask16_u8(_mm512_cmp_ps_mask(x, splat(wanted), _CMP_EQ_OQ),
                             _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q)) == 0;
#else
  return any((x == wanted) | (x != x));
#endif
}

inline std::int64_t find_winner(const float* x, float best, std::int64_t count) {
  i64 found = kNoWinner;
  for (i64 first = 0; first < count; first += kLanes) {
    const Vector values = first + kLanes <= count ? load(x + first) : Part(count - first).load(x + first);
    if (__builtin_expect(!has_nan_or(values, best), 1)) continue;
    for (i64 i = first; i < first + kLanes && i < count; ++i) {
      if (x[i] != best && !math::is_nan(x[i])) continue;
      if (found != kNoWinner) return kSeveralWinners;
      found = i;
    }
  }
  return found;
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
