// ONNX Runtime's causal attention over a cache, as its model builder writes it for decoders.
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "ops/attention.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/normalisation.hpp"

namespace isobit::onnx {
namespace {

enum Input : std::uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPositions,
  kTotalLength,
  kCosines,
  kSines,
  kPositions,
  kBias,
  kSinks,
  kQueryNorm = 14,
  kKeyNorm,
};

/// q, k and v with their heads apart.
Values operands_of(const Call& c) {
  const std::int64_t heads = c.integer("num_heads");
  const std::int64_t shared = c.integer("kv_num_heads");
  if (c.has_input(kKey))
    return {split_heads(c.input(kQuery), heads), split_heads(c.input(kKey), shared),
            split_heads(c.input(kValue), shared)};
  return split(split_heads(c.input(kQuery), heads + 2 * shared), 1, {heads, shared, shared});
}

/// `past` has the number of earlier tokens of each sample.
void rotate(const Call& c, Value& q, Value& k, Value past) {
  Value positions = unsqueeze(past, {1}) + ops::iota(c.builder(), q.size(2));
  if (c.has_input(kPositions)) positions = c.input(kPositions);
  const auto table = [&](Input input) { return unsqueeze(take(c.input(input), positions, 0), {1}); };
  for (Value* x : {&q, &k}) *x = rotate_pairs(*x, table(kCosines), table(kSines), c.flag("rotary_interleaved"));
}

/// A sink is the score of one more key, without a value, that every query sees.
Value with_sinks(const Call& c, Value& k, Value& v, Value bias) {
  for (Value* x : {&k, &v}) *x = pad_axis(*x, 2, 1, 0, 0);
  const Value padded = pad_axis(bias, -1, 1, 0, 0);
  if (!c.has_input(kSinks)) return padded;
  return select(equal(ops::iota(c.builder(), k.size(2)), 0), with_trailing_axes(c.input(kSinks), 2), padded);
}

Values group_query_attention(const Call& c) {
  c.ignore({"rotary_interleaved", "qk_norm_epsilon"});
  if (c.flag("sliding_window_cache") || c.flag("qk_output") || c.text("k_quant_type", "NONE") != "NONE" ||
      c.text("v_quant_type", "NONE") != "NONE") {
    fail(
        "a windowed or quantised cache and the scores as an output are not supported. Use a file of this model without "
        "them.");
  }
  Values parts = operands_of(c);
  if (c.has_input(kQueryNorm)) {
    const double epsilon = c.real("qk_norm_epsilon", 1e-6F);
    parts[0] = rms_norm(parts[0], {-1}, c.input(kQueryNorm), c.real("q_norm_epsilon", epsilon));
    parts[1] = rms_norm(parts[1], {-1}, c.input(kKeyNorm), c.real("k_norm_epsilon", epsilon));
  }
  const Value lengths = reshape(cast(c.input(kLastPositions), DType::i64), {-1}) + 1;
  // A first prompt is padded at its end.
  const Value past = maximum(lengths - parts[0].size(2), 0);
  if (c.flag("do_rotary")) rotate(c, parts[0], parts[1], past);
  const Expr total = c.size(kTotalLength);
  for (const int i : {1, 2}) {
    const Value cache = c.optional_input(kPastKey + i - 1).value_or(narrow(parts[i], 2, 0, 0));
    parts[i] = write_cache(pad_axis(cache, 2, 0, max(total - cache.size(2), 0), 0), parts[i], past, 2, false);
  }

  const Expr& keys = parts[1].size(2);
  Value allowed = less(ops::iota(c.builder(), keys), with_trailing_axes(lengths, 3));
  if (c.flag("causal", true)) {
    const std::int64_t window = c.integer("local_window_size", -1);
    allowed = allowed & band_mask(with_trailing_axes(past, 3), parts[0].size(2), keys,
                                  window > 0 ? std::optional(window - 1) : std::nullopt, 0);
  }
  Value bias = ops::mask_to_bias(allowed, parts[0].dtype());
  if (const OptionalValue given = c.optional_input(kBias))
    bias = select(allowed, pad_axis(*given, -1, 0, keys - given->size(-1), 0), -ops::kInfinity);
  Value k = parts[1];
  Value v = parts[2];
  if (c.integer("smooth_softmax", 0) > 0 || c.has_input(kSinks)) bias = with_sinks(c, k, v, bias);
  const double scale = c.real("scale", 0);
  const ops::Attention made = ops::attention(parts[0], k, v,
                                             {.scale = scale != 0 ? std::optional(scale) : std::nullopt,
                                              .cap = c.real("softcap", 0),
                                              .bias = bias,
                                              .empty_guard = true});
  return {join_heads(made.output), parts[1], parts[2]};
}

}  // namespace

void add_group_query_attention(OperatorTable& table) {
  table.add("com.microsoft.GroupQueryAttention", group_query_attention,
            "No windowed or quantised cache, and no `query_seqlens`.");
}

}  // namespace isobit::onnx
