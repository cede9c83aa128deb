// The weights of float32 attention, with the bits of a softmax that is spelt out.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/trees.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

/// Scales a row and adds its biases. Returns the largest score in each lane, overlooking NaN and the sign of zero:
/// a NaN spreads through the sum anyway, and exp(-0) is exp(+0).
template <int kBiases>
ISOBIT_FN Vector scale_scores(const Scores& scores, i64 row) {
  float* x = scores.data + row * scores.stride;
  const float* biases[2] = {};
  for (int i = 0; i < kBiases; ++i)
    biases[i] = static_cast<const float*>(scores.biases[i].data) + row * scores.biases[i].stride;
  const Vector scale = splat(scores.scale);
  const i64 keys = scores.keys;
  Vector largest = splat(Greatest::kNeutral);
  const auto score = [&](i64 key, auto read) __attribute__((always_inline)) {
    if constexpr (kBiases == 0) return load(x + key) * scale;
    const Vector bias = kBiases == 1 ? read(biases[0] + key) : read(biases[0] + key) + read(biases[1] + key);
    return multiply_add(load(x + key), scale, bias);
  };
  const auto note = [&](Vector value) __attribute__((always_inline)) { largest = value > largest ? value : largest; };
  i64 key = 0;
  for (; key + kLanes <= keys; key += kLanes) {
    const Vector value = score(key, [](const float* memory) { return load(memory); });
    store(x + key, value);
    note(value);
  }
  if (key < keys) {
    // The last vector is filled up with a real score, which changes no maximum and is no slower to exponentiate.
    const Part part(keys - key);
    Vector value = score(key, [&](const float* memory) { return part.load(memory); });
    value = part.load(reinterpret_cast<const float*>(&value), splat(value[0]));
    store(x + key, value);
    note(value);
  }
  return largest;
}

inline void softmax(const Scores& scores, MapLoop exp) {
  const i64 padded = (scores.keys + kLanes - 1) / kLanes * kLanes;
  for (i64 first = 0; first < scores.rows; first += kLanes) {
    const i64 count = scores.rows - first < kLanes ? scores.rows - first : kLanes;
    float* block = scores.data + first * scores.stride;
    const auto update = [&, stride = scores.stride](Vector operands, auto function) __attribute__((always_inline)) {
      for (i64 row = 0; row < count; ++row) {
        const Vector operand = splat(operands[row]);
        for (float *x = block + row * stride, *end = x + padded; x < end; x += kLanes)
          store(x, function(load(x), operand));
      }
    };
    Vector vectors[kLanes];
    for (i64 row = 0; row < count; ++row) {
      vectors[row] = scores.bias_count == 0   ? scale_scores<0>(scores, first + row)
                     : scores.bias_count == 1 ? scale_scores<1>(scores, first + row)
                                              : scale_scores<2>(scores, first + row);
    }
    update(fold_each<Greatest>(vectors, count), [](Vector x, Vector largest) { return x - largest; });
    const Rows operand{block, scores.stride};
    exp(block, &operand, count, scores.stride);
    for (i64 row = 0; row < count; ++row)
      vectors[row] = fold_to_vector<Sum>(block + row * scores.stride, scores.keys, scores.scratch);
    const Vector inverses = 1 / (fold_each<Sum>(vectors, count) + 0);
    if (scores.nan_guard) {
      // Weights are not negative, so this is false only for NaN.
      update(inverses, [](Vector x, Vector inverse) { return x * inverse >= 0 ? x * inverse : Vector{}; });
    } else {
      update(inverses, [](Vector x, Vector inverse) { return x * inverse; });
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
