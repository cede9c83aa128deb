#include "ops/attention.hpp"

#include <cmath>

#include "base/text.hpp"
#include "ops/control.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

Value with_heads(Value x, const Expr& heads) {
  if (const std::int64_t shared = x.size(1).constant().value_or(0);
      shared > 0 && heads.constant().value_or(0) % shared != 0)
    fail("its {} shared heads do not divide the {} heads", shared, to_string(heads));
  return x.size(1) == heads ? x : repeat_each(x, 1, floordiv(heads, x.size(1)));
}

Value scale_for(Value q, std::optional<double> scale) {
  const DType dtype = compute_type(q.dtype());
  if (const std::optional<std::int64_t> size = q.size(-1).constant(); size && !scale)
    scale = 1 / std::sqrt(static_cast<double>(*size));
  return scale ? full(q.builder(), dtype, {}, *scale)
               : cast(1 / sqrt(full(q.builder(), DType::f64, {}, q.size(-1))), dtype);
}

}  // namespace

Value split_heads(Value x, std::int64_t heads) {
  x.expect_rank(3, 3);
  return move_axis(reshape_axes(x, 2, 3, {positive(heads, "the number of heads"), -1}), 2, 1);
}

Value join_heads(Value x) { return reshape_axes(move_axis(x, 1, 2), 2, 4, {-1}); }

Attention attention(Value q, Value k, Value v, const AttentionOptions& options) {
  for (const Value operand : {q, k, v}) operand.expect_rank(4, 4);
  const Value scores =
      map(Fn::mul, {matmul(q, transpose(with_heads(k, q.size(1)))), scale_for(q, options.scale)}, q.dtype());
  Value capped = scores;
  if (options.cap > 0)
    capped = rounded_once(scores, [&](Value s) { return map(Fn::tanh, {s / options.cap}) * options.cap; });
  Value biased = capped;
  if (options.bias) biased = map(Fn::add, {capped, broadcast(*options.bias, capped.shape())}, q.dtype());
  if (options.edit_scores) biased = options.edit_scores(widen(biased));
  Value weights = softmax(biased, -1);
  if (options.empty_guard) weights = select(equal(reduce(Fn::max, biased, {-1}), -kInfinity), 0, weights);
  if (options.edit_weights) weights = options.edit_weights(widen(weights));
  return {matmul(cast(weights, v.dtype()), with_heads(v, q.size(1))), scores, capped, biased, weights};
}

Value mask_to_bias(Value allowed, DType dtype, double penalty) {
  return select(allowed, 0, full(allowed.builder(), dtype, {}, penalty));
}

Value band_mask(Value offset, const Expr& queries, const Expr& keys, std::optional<std::int64_t> before,
                std::optional<std::int64_t> after) {
  const Value ahead = iota(offset.builder(), keys) - (iota(offset.builder(), queries, 1) + offset);
  const Value not_too_late = less_equal(ahead, after.value_or(kLargestSize));
  return before ? not_too_late & less_equal(-ahead, *before) : not_too_late;
}

Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved) {
  const Expr& pairs = cosines.size(-1);
  const Value rotated = rounded_once(x, [&](Value v) {
    const Value first = narrow(v, -1, 0, pairs, interleaved ? 2 : 1);
    const Value second = narrow(v, -1, interleaved ? 1 : pairs, pairs, interleaved ? 2 : 1);
    const Value both =
        stack({cosines * first - sines * second, sines * first + cosines * second}, interleaved ? -1 : -2);
    return reshape_axes(both, x.rank() - 1, x.rank() + 1, {-1});
  });
  const Expr rest = x.size(-1) - 2 * pairs;
  return rest == 0 ? rotated : concat({rotated, narrow(x, -1, 2 * pairs, rest)}, -1);
}

LinearAttention linear_attention(Value q, Value k, Value v, const LinearAttentionOptions& options) {
  Builder& builder = q.builder();
  const KeepFloat32 inside(builder);
  const Expr& heads = v.size(1);
  const Value keys = with_heads(k, heads);
  const Value queries = with_heads(q, max(q.size(1), heads));
  const DType state_type = options.state.value_or(q).dtype();
  const Value start =
      widen(options.state.value_or(full(builder, q.dtype(), {v.size(0), heads, k.size(3), v.size(3)}, 0)));
  const Step done = repeat(builder, q.size(2), {start}, [&](Body& body, Value time, const Values& before) {
    const auto now = [&](Value x, std::int64_t new_axis) {
      return widen(unsqueeze(take(body.capture(x), time, 2), {new_axis}));
    };
    const Value key = now(keys, -1);
    Value value = now(v, -2);
    Value state = before[0];
    if (options.decay) state = state * exp(now(*options.decay, -1));
    if (options.rate) value = now(*options.rate, -1) * (value - sum(state * key, {-2}));
    state = state + key * value;
    const Value query = now(queries, -1);
    Step step{.state = {state}, .slices = {squeeze(sum(with_heads(state, query.size(1)) * query, {-2}), {-2})}};
    if (options.keep_states) step.slices.push_back(cast(state, state_type));
    return step;
  });
  return {cast(move_axis(done.slices[0], 0, 2) * scale_for(q, options.scale), q.dtype()),
          cast(done.state[0], state_type),
          options.keep_states ? OptionalValue(move_axis(done.slices[1], 0, 1)) : std::nullopt};
}

}  // namespace isobit::ops
