// The sums of a variance and of a softmax, whose terms go from registers straight into their tree.
#pragma once

#include "cpu/activations.hpp"
#include "cpu/trees.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

/// Enough vectors to hide the latency of an exponential's steps, as far as the registers allow.
constexpr int kGroupVectors = kLanes == 16 ? 8 : 4;

template <CentredSums::Term kTerm, int kCount>
ISOBIT_FN void make_terms(Vector (&x)[kCount]) {
  using Term = CentredSums::Term;
  Vector powers[kCount];
  ISOBIT_UNROLL for (int i = 0; i < kCount; ++i) powers[i] = x[i];
  if constexpr (kTerm == Term::exp || kTerm == Term::exp_unless_zero)
    are_within(x, kTameExponent) ? tame_exp(powers) : apply<Exp>(powers);
  ISOBIT_UNROLL for (int i = 0; i < kCount; ++i) {
    if constexpr (kTerm == Term::square) x[i] *= x[i];
    if constexpr (kTerm == Term::exp) x[i] = powers[i];
    if constexpr (kTerm == Term::exp_unless_zero) x[i] = x[i] == 0 ? Vector{} : powers[i];
  }
}

/// Over kSpan vectors, of which the first kCount are there.
template <int kSpan, int kCount>
ISOBIT_FN Vector tree_of(const Vector* x) {
  if constexpr (kCount <= 0) {
    return splat(Sum::kNeutral);
  } else if constexpr (kSpan == 1) {
    return *x;
  } else {
    constexpr int kHalf = kSpan / 2;
    return pair_up<Sum>(tree_of<kHalf, kCount>(x), tree_of<kHalf, kCount - kHalf>(kCount > kHalf ? x + kHalf : x));
  }
}

/// The first levels of the tree over `count` terms, which take at most kCount vectors.
template <CentredSums::Term kTerm, bool kWhole, int kCount = kGroupVectors>
ISOBIT_FN Vector sum_group(const float* values, Vector centre, float* kept, Vector& zeros, i64 count) {
  if constexpr (!kWhole && kCount > 1) {
    if (count <= i64{kCount - 1} * kLanes)
      return sum_group<kTerm, false, kCount - 1>(values, centre, kept, zeros, count);
  }
  const auto lanes = static_cast<int>(count - i64{kCount - 1} * kLanes);
  const Part last(lanes);
  const auto is_whole = [](int i) { return kWhole || i + 1 < kCount; };
  Vector x[kCount];
  ISOBIT_UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = (is_whole(i) ? load(values + i * kLanes) : last.load(values + i * kLanes, centre)) - centre;
    if constexpr (kTerm == CentredSums::Term::exp_unless_zero)
      zeros = (is_whole(i) ? x[i] == 0 : (x[i] == 0) & (lane_numbers() < lanes)) ? zeros + 1 : zeros;
  }
  make_terms<kTerm>(x);
  ISOBIT_UNROLL for (int i = 0; i < kCount; ++i) {
    if (kept != nullptr) is_whole(i) ? store(kept + i * kLanes, x[i]) : last.store(kept + i * kLanes, x[i]);
    if (!is_whole(i)) x[i] = lane_numbers() < lanes ? x[i] : splat(Sum::kNeutral);
  }
  return tree_of<kGroupVectors, kCount>(x);
}

template <CentredSums::Term kTerm>
[[gnu::flatten]] void sum_centred_as(const CentredSums& given) {
  constexpr i64 kGroup = i64{kGroupVectors} * kLanes, kLine = 16;
  const CentredSums sums = given;
  const i64 ahead = sums.rows * sums.x.stride;
  for (i64 first = 0; first < sums.rows; first += kLanes) {
    const i64 count = sums.rows - first < kLanes ? sums.rows - first : kLanes;
    Vector vectors[kLanes], zeros[kLanes];
    for (i64 row = first; row < first + count; ++row) {
      const float* x = static_cast<const float*>(sums.x.data) + row * sums.x.stride;
      const Vector centre = splat(sums.centres[row]);
      const auto kept = [&](i64 i) {
        return kTerm != CentredSums::Term::exp || sums.kept == nullptr ? nullptr
                                                                       : sums.kept + row * sums.kept_stride + i;
      };
      // These rows are in the cache already, so there is time to fetch those that follow, and the place of the results.
      const auto* target = static_cast<const float*>(sums.target.data) + row * sums.target.stride;
      const auto fetch = [&](i64 i) __attribute__((always_inline)) {
        __builtin_prefetch(x + ahead + i, 0, 2);
        __builtin_prefetch(target + i, 0, 2);
      };
      Vector found{};
      i64 i = 0, done = 0;
      for (; i + kGroup <= sums.columns; i += kGroup, done += kLanes) {
        ISOBIT_UNROLL for (i64 line = 0; line < kGroup; line += kLine) fetch(i + line);
        store(sums.scratch + done, sum_group<kTerm, true>(x + i, centre, kept(i), found, kGroup));
      }
      if (i < sums.columns) {
        for (i64 line = i; line < sums.columns; line += kLine) fetch(line);
        store(sums.scratch + done, sum_group<kTerm, false>(x + i, centre, kept(i), found, sums.columns - i));
        done += kLanes;
      }
      vectors[row - first] = fold_to_vector<Sum>(sums.scratch, done, sums.scratch);
      zeros[row - first] = found;
    }
    Part(count).store(sums.results + first, fold_each<Sum>(vectors, count));
    if (sums.zeros == nullptr) continue;
    const Vector totals = fold_each<Sum>(zeros, count);
    for (i64 row = 0; row < count; ++row) sums.zeros[first + row] += static_cast<int>(totals[row]);
  }
}

inline void sum_centred(const CentredSums& sums) {
  using Term = CentredSums::Term;
  switch (sums.term) {
    case Term::square: return sum_centred_as<Term::square>(sums);
    case Term::exp: return sum_centred_as<Term::exp>(sums);
    case Term::exp_unless_zero: return sum_centred_as<Term::exp_unless_zero>(sums);
  }
}

}  // namespace
}  // namespace isobit::cpu
