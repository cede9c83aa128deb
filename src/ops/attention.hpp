// Attention and what goes with it. Tensors with heads have the form [batch, heads, length, size].
#pragma once

#include <functional>

#include "ops/value.hpp"

namespace isobit::ops {

/// From [batch, length, heads * size], and back.
Value split_heads(Value x, std::int64_t heads);
Value join_heads(Value x);

struct AttentionOptions {
  /// By default 1 / sqrt(size).
  std::optional<double> scale{};
  /// If above 0, scores become cap * tanh(scores / cap).
  double cap = 0;
  /// Added to the scores.
  OptionalValue bias{};
  /// A row whose scores are all -inf, as they are when every key is masked, gives zeros rather than NaN.
  bool empty_guard = false;
  /// Replace the scores and the weights. These see and return at least float32.
  std::function<Value(Value)> edit_scores{}, edit_weights{};
};

/// The output, and the stages before it.
struct Attention {
  Value output, scores, capped_scores, biased_scores, weights;
};
/// Consecutive heads of q share one head of k and v if those have fewer.
Attention attention(Value q, Value k, Value v, const AttentionOptions& options);

/// 0 where `allowed`, and `penalty` elsewhere.
Value mask_to_bias(Value allowed, DType dtype, double penalty = -kInfinity);
/// Whether query i may see key j: from `before` positions before i + offset to `after` positions after it.
Value band_mask(Value offset, const Expr& queries, const Expr& keys, std::optional<std::int64_t> before,
                std::optional<std::int64_t> after);

/// Rotates pairs among the first 2n elements of the last axis of x, by the angles whose n cosines and sines are given.
/// A pair is two neighbours if `interleaved`, and otherwise i and n + i.
Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved);

struct LinearAttention {
  Value output, state;
  OptionalValue states;  // after each position: [batch, length, heads, key size, value size]
};
/// At each position: state *= exp(decay); v = rate * (v - kᵀ state), if a rate is given; state += k vᵀ;
/// output = scale * qᵀ state. The state is [batch, heads, key size, value size] and by default starts at zero.
struct LinearAttentionOptions {
  OptionalValue state{}, decay{}, rate{};
  std::optional<double> scale{};
  bool keep_states = false;
};
LinearAttention linear_attention(Value q, Value k, Value v, const LinearAttentionOptions& options);

}  // namespace isobit::ops
