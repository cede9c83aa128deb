// The weights of float32 attention, with the bits of a softmax that is spelt out.
#pragma once

#include "cpu/activations.hpp"
#include "cpu/isa.hpp"
#include "cpu/trees.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

/// Scales a row and adds its bias. Returns the largest score in each lane, overlooking NaN and the sign of zero:
/// a NaN spreads through the sum anyway, and exp(-0) is exp(+0). `least` gets the least, likewise.
template <bool kBiased, bool kHides>
ISOBIT_FN Vector scale_scores(const Scores& scores, i64 row, Vector& least) {
  float* x = scores.data + row * scores.stride;
  const float* biases = kBiased ? static_cast<const float*>(scores.bias.data) + row * scores.bias.stride : nullptr;
  const Vector scale = splat(scores.scale);
  const i64 keys = scores.keys;
  Vector largest = splat(Greatest::kNeutral);
  const auto score = [&](i64 key, auto read) __attribute__((always_inline)) {
    if constexpr (!kBiased) return load(x + key) * scale;
    const Vector bias = read(biases + key);
    const Vector sum = multiply_add(load(x + key), scale, bias);
    if constexpr (kHides) return bias == Greatest::kNeutral ? bias : sum;
    return sum;
  };
  Vector smallest = splat(Least::kNeutral);
  const auto note = [&](Vector value) __attribute__((always_inline)) { largest = value > largest ? value : largest; };
  i64 key = 0;
  for (; key + kLanes <= keys; key += kLanes) {
    const Vector value = score(key, [](const float* memory) { return load(memory); });
    store(x + key, value);
    note(value);
    smallest = value < smallest ? value : smallest;
  }
  least = smallest;
  if (key < keys) {
    // The last vector is filled up with scores whose weight is 0.
    const Part part(keys - key);
    Vector value = score(key, [&](const float* memory) { return part.load(memory); });
    value = part.load(reinterpret_cast<const float*>(&value), splat(Greatest::kNeutral));
    store(x + key, value);
    note(value);
  }
  return largest;
}

/// Exponentiates kCount <= 4 vectors of scores, and returns the first two levels of their sum.
template <int kCount, bool kTame = false>
ISOBIT_FN Vector exponentiate(float* scores, Vector largest) {
  Vector x[kCount];
  ISOBIT_UNROLL for (int i = 0; i < kCount; ++i) x[i] = load(scores + i * kLanes) - largest;
  kTame ? tame_exp(x) : apply<Exp>(x);
  Vector terms[4] = {};
  ISOBIT_UNROLL for (int i = 0; i < kCount; ++i) store(scores + i * kLanes, terms[i] = x[i]);
  return pair_up<Sum>(pair_up<Sum>(terms[0], terms[1]), pair_up<Sum>(terms[2], terms[3]));
}

/// Returns subtrees of the row's sum, as fold_to_vector does. No weight of the first `tame` is subnormal or 0.
ISOBIT_FN Vector exponentiate_row(float* row, i64 length, i64 tame, Vector largest, float* scratch) {
  i64 done = 0;
  // With registers for them, twice as many vectors hide more of the latency.
  for (; kLanes == 16 && tame >= 8 * kLanes; tame -= 8 * kLanes, length -= 8 * kLanes, row += 8 * kLanes) {
    Vector x[8];
    ISOBIT_UNROLL for (int i = 0; i < 8; ++i) x[i] = load(row + i * kLanes) - largest;
    tame_exp(x);
    ISOBIT_UNROLL for (int i = 0; i < 8; ++i) store(row + i * kLanes, x[i]);
    ISOBIT_UNROLL for (int i = 0; i < 8; i += 4, done += kLanes)
        store(scratch + done, pair_up<Sum>(pair_up<Sum>(x[i], x[i + 1]), pair_up<Sum>(x[i + 2], x[i + 3])));
  }
  for (; tame >= 4 * kLanes; tame -= 4 * kLanes, length -= 4 * kLanes, row += 4 * kLanes, done += kLanes)
    store(scratch + done, exponentiate<4, true>(row, largest));
  for (; length >= 4 * kLanes; length -= 4 * kLanes, row += 4 * kLanes, done += kLanes)
    store(scratch + done, exponentiate<4>(row, largest));
  if (length > 0) {
    store(scratch + done, length == kLanes       ? exponentiate<1>(row, largest)
                          : length == 2 * kLanes ? exponentiate<2>(row, largest)
                                                 : exponentiate<3>(row, largest));
    done += kLanes;
  }
  return fold_to_vector<Sum>(scratch, done, scratch);
}

/// x * factor, both from +0 to 1. Multiplying a subnormal is slow on Intel's cores, so its bits are multiplied as an
/// integer instead, which the addition of 2²³ rounds.
ISOBIT_FN Vector shrunk(Vector x, Vector factor) {
  const IntVector is_subnormal = IntVector(x) < 1 << 23;
  const Vector shifter = is_subnormal ? splat(0x1p23F) : Vector{};
  const Vector operand = is_subnormal ? __builtin_convertvector(IntVector(x), Vector) : x;
  return Vector(IntVector(multiply_add(operand, factor, shifter)) - IntVector(shifter));
}

inline void softmax(const Scores& scores) {
  constexpr float kTameRange = 64;
  // So that long rows stay in the first-level cache between the passes.
  const i64 group = scores.stride > 256 && kLanes > 4 ? 4 : kLanes;
  const i64 stride = scores.stride, length = (scores.keys + kLanes - 1) / kLanes * kLanes;
  for (i64 first = 0; first < scores.rows; first += group) {
    const i64 count = scores.rows - first < group ? scores.rows - first : group;
    float* block = scores.data + first * stride;
    Vector vectors[kLanes], leasts[kLanes];
    for (i64 row = 0; row < count; ++row) {
      vectors[row] = scores.bias.data == nullptr ? scale_scores<false, false>(scores, first + row, leasts[row])
                     : scores.hides              ? scale_scores<true, true>(scores, first + row, leasts[row])
                                                 : scale_scores<true, false>(scores, first + row, leasts[row]);
    }
    const Vector largest = fold_each<Greatest>(vectors, count);
    const IntVector is_tame = largest - fold_each<Least>(leasts, count) < kTameRange;
    const auto tame = [&](i64 row) { return is_tame[row] != 0 ? scores.keys / kLanes * kLanes : 0; };
    bool zeroed[kLanes];
    for (i64 row = 0; row < count; ++row) {
      bool is_empty = largest[row] == Greatest::kNeutral;
      for (i64 key = 0; is_empty && key < scores.keys; ++key) is_empty = !math::is_nan(block[row * stride + key]);
      zeroed[row] = is_empty ? scores.zero_if_empty : scores.zero_if_nan;
      vectors[row] = exponentiate_row(block + row * stride, length, tame(row), splat(largest[row]), scores.scratch);
    }
    const Vector inverses = 1 / fold_each<Sum>(vectors, count);
    for (i64 row = 0; row < count; ++row) {
      // A sum is at least 1 or else NaN, so the weights of a row are all NaN or none is.
      const Vector inverse = splat(inverses[row]);
      float* const end = block + row * stride + length;
      if (math::is_nan(inverses[row])) {
        for (float* x = end - length; x < end; x += kLanes) store(x, zeroed[row] ? Vector{} : inverse);
      } else {
        float* x = end - length;
        for (const float* stop = x + tame(row); x < stop; x += kLanes) store(x, load(x) * inverse);
        for (; x < end; x += kLanes) store(x, shrunk(load(x), inverse));
      }
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
