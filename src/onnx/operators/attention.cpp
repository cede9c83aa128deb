#include "ops/attention.hpp"

#include "base/errors.hpp"
#include "onnx/operators.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

std::optional<double> scale_of(const Call& c) { return c.has("scale") ? std::optional(c.real("scale")) : std::nullopt; }

std::optional<std::int64_t> window_size(const Call& c, std::string_view attribute) {
  const std::int64_t size = c.integer(attribute, -1);
  return size < 0 ? std::nullopt : std::optional(size);
}

/// The sum of the mask, the causal or sliding window, and the padding of the cache.
OptionalValue attention_bias(const Call& c, Value q, const Expr& keys) {
  OptionalValue bias = c.optional_input(3);
  if (bias && bias->dtype() == DType::boolean) bias = ops::mask_to_bias(*bias, q.dtype());
  if (bias && !is_float(bias->dtype())) bias = cast(*bias, q.dtype());
  // Before opset 24 a mask only broadcasts. From then on, one that is too short hides the last keys.
  if (bias && bias->rank() > 0 && c.opset() >= 24) {
    c.builder().require_nonnegative(keys - bias->size(-1), "the mask is longer than the keys");
    bias = pad_axis(*bias, -1, 0, keys - bias->size(-1), -ops::kInfinity);
  }
  const auto restrict_to = [&](Value allowed) {
    bias = bias ? select(allowed, *bias, -ops::kInfinity) : ops::mask_to_bias(allowed, q.dtype());
  };

  Value offset = ops::full(c.builder(), DType::i64, {}, c.has_input(4) ? c.input(4).size(2) : 0);
  if (c.has_input(6)) {
    const Value lengths = reshape(c.input(6), {-1, 1, 1, 1});
    restrict_to(less(ops::iota(c.builder(), keys), lengths));
    if (!c.has_input(4)) offset = lengths - q.size(2);
  }
  const std::optional<std::int64_t> before = window_size(c, "left_window_size");
  std::optional<std::int64_t> after = window_size(c, "right_window_size");
  if (c.flag("is_causal")) after = 0;
  if (before || after) restrict_to(band_mask(offset, q.size(2), keys, before, after));
  return bias;
}

Values attention(const Call& c) {
  c.ignore({"softmax_precision", "q_num_heads", "kv_num_heads"});
  const bool joined_heads = c.input().rank() == 3;
  const auto operand = [&](std::size_t position, std::string_view heads) {
    return joined_heads ? split_heads(c.input(position), c.integer(heads)) : c.input(position);
  };
  const Value q = operand(0, "q_num_heads");
  Value k = operand(1, "kv_num_heads");
  Value v = operand(2, "kv_num_heads");
  if (c.has_input(4)) k = ops::concat({c.input(4), k}, 2);
  if (c.has_input(5)) v = ops::concat({c.input(5), v}, 2);
  const ops::Attention made =
      ops::attention(q, k, v,
                     {.scale = scale_of(c),
                      .cap = c.real("softcap", 0),
                      .bias = attention_bias(c, q, k.size(2)),
                      .empty_guard = c.has_input(3) || c.has_input(6) || window_size(c, "left_window_size")});
  const Values stages{made.scores, made.capped_scores, made.biased_scores, made.weights};
  return {joined_heads ? join_heads(made.output) : made.output, k, v,
          stages[ops::in_range(c.integer("qk_matmul_output_mode", 0), 0, 3, "qk_matmul_output_mode")]};
}

Value flex_attention(const Call& c) {
  const DType precision = c.dtype("softmax_precision", compute_type(c.input().dtype()));
  const auto edit = [&](std::string_view attribute) -> std::function<Value(Value)> {
    if (!c.has(attribute)) return {};
    return [&c, attribute, precision](Value x) {
      const Items results = Scope(c.scope(), nullptr).run(c.graph(attribute), {cast(x, precision)});
      if (results.size() != 1) reject("{} must have one output", attribute);
      return as_tensor(results[0]);
    };
  };
  return ops::attention(c.input(0), c.input(1), c.input(2),
                        {.scale = scale_of(c), .edit_scores = edit("score_mod"), .edit_weights = edit("prob_mod")})
      .output;
}

Values linear_attention(const Call& c) {
  c.ignore({"chunk_size"});
  const auto [gated, corrected] = c.choice<std::pair<bool, bool>>(
      "update_rule",
      {{"gated_delta", {true, true}}, {"linear", {false, false}}, {"gated", {true, false}}, {"delta", {false, true}}});
  const std::int64_t key_heads = c.integer("kv_num_heads");
  const std::int64_t heads = c.integer("v_num_heads", 0) > 0 ? c.integer("v_num_heads") : key_heads;
  ops::LinearAttentionOptions options{.state = c.optional_input(3), .keep_states = c.output_count() > 2};
  if (gated) options.decay = split_heads(c.input(4), heads);
  if (corrected) options.rate = split_heads(c.input(5), c.input(5).fixed_size(-1));
  if (c.real("scale", 0) != 0) options.scale = c.real("scale");
  const ops::LinearAttention made =
      ops::linear_attention(split_heads(c.input(0), c.integer("q_num_heads")), split_heads(c.input(1), key_heads),
                            split_heads(c.input(2), heads), options);
  Values outputs{join_heads(made.output), made.state};
  if (made.states) outputs.push_back(*made.states);
  return outputs;
}

Value rotary_embedding(const Call& c) {
  c.ignore({"num_heads"});
  const bool joined_heads = c.input().rank() == 3;
  const Value x = joined_heads ? split_heads(c.input(), c.integer("num_heads")) : c.input();
  const Expr rotated = c.integer("rotary_embedding_dim", 0) > 0 ? c.integer("rotary_embedding_dim") : x.size(-1);
  const auto table = [&](std::size_t position) {
    const Value rows = c.has_input(3) ? take(c.input(position), c.input(3), 0) : c.input(position);
    return unsqueeze(narrow(rows, -1, 0, floordiv(rotated, 2)), {-3});
  };
  const Value y = rotate_pairs(x, table(1), table(2), c.flag("interleaved"));
  return joined_heads ? join_heads(y) : y;
}

}  // namespace

void add_attention(OperatorTable& table) {
  table.add("Attention", attention, "Softmax works in at least float32, whatever `softmax_precision` says.");
  table.add("LinearAttention", linear_attention, "A loop over positions.");
  table.add("RotaryEmbedding", rotary_embedding);
  table.add("ai.onnx.preview.FlexAttention", flex_attention);
}

}  // namespace isobit::onnx
