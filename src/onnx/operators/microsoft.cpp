// The fused operators that ONNX Runtime's optimiser leaves in transformer models.
#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "ops/attention.hpp"
#include "ops/elementwise.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/normalisation.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"

namespace isobit::onnx {
namespace {

constexpr float kEpsilon = 1e-12F;

Value plus_input(const Call& c, Value x, std::size_t position) {
  return c.has_input(position) ? x + c.input(position) : x;
}

/// Which keys count, from a mask of lengths [batch], of ends and starts [2 * batch], or of ones and zeros.
Value allowed_keys(Value mask, const Expr& batch, const Expr& keys) {
  mask.expect_rank(1, 3);
  if (mask.rank() > 1) return less(0, reshape_axes(mask, 1, 1, Shape(4 - mask.rank(), 1)));
  const Value key = ops::iota(mask.builder(), keys);
  const Value limits = with_trailing_axes(cast(mask, DType::i64), 3);
  if (mask.size(0) == batch) return less(key, limits);
  // Only the run may tell which of the two it is. Starts that are missing are 0.
  const Expr missing = 2 * batch - mask.size(0);
  mask.builder().require_equal(missing * (missing - batch), 0, "the mask does not have one length per sample");
  const Value both = pad_axis(limits, 0, 0, missing, 0);
  return less(key, narrow(both, 0, 0, batch)) & less_equal(narrow(both, 0, batch, batch), key);
}

Value masked_attention(const Call& c, Value q, Value k, Value v, const OptionalValue& mask, OptionalValue bias) {
  const double penalty = c.real("mask_filter_value", -10000);
  const auto add = [&](Value more) { bias = bias ? *bias + more : more; };
  if (mask) add(ops::mask_to_bias(allowed_keys(*mask, q.size(0), k.size(2)), q.dtype(), penalty));
  if (c.flag("unidirectional")) {
    add(ops::mask_to_bias(
        band_mask(ops::full(c.builder(), DType::i64, {}, k.size(2) - q.size(2)), q.size(2), k.size(2), {}, 0),
        q.dtype()));
  }
  const double scale = c.real("scale", 0);
  return join_heads(
      ops::attention(q, k, v, {.scale = scale != 0 ? std::optional(scale) : std::nullopt, .bias = bias}).output);
}

Values attention(const Call& c) {
  if (c.flag("do_rotary") || c.flag("past_present_share_buffer") || c.has_input(6)) {
    fail(
        "rotary embeddings and shared cache buffers are not supported here. Use the model as it was before ONNX "
        "Runtime optimised it.");
  }
  const Value projected = gemm(c.input(0), c.input(1), c.optional_input(2));
  Values parts = c.has("qkv_hidden_sizes") ? split(projected, -1, to_shape(c.integers("qkv_hidden_sizes")))
                                           : split_evenly(projected, -1, 3);
  if (parts.size() != 3) reject("qkv_hidden_sizes must have three entries");
  for (Value& part : parts) part = split_heads(part, c.integer("num_heads"));
  for (int i = 0; c.has_input(4) && i < 2; ++i) parts[1 + i] = ops::concat({pick(c.input(4), 0, i), parts[1 + i]}, 2);
  Values outputs{masked_attention(c, parts[0], parts[1], parts[2], c.optional_input(3), c.optional_input(5))};
  if (c.output_count() > 1) outputs.push_back(ops::stack({parts[1], parts[2]}, 0));
  return outputs;
}

/// q, k or v. Several may be packed in one input of the shape [batch, length, heads, which, size].
Value unpacked(const Call& c, int which) {
  for (const int packed : {0, 1}) {
    if (which >= packed && c.input(packed).rank() == 5)
      return reshape_axes(pick(c.input(packed), 3, which - packed), 2, 4, {-1});
  }
  return c.input(which);
}

Values multi_head_attention(const Call& c) {
  if (c.has_input(8) || c.has_input(9))
    fail("shared cache buffers are not supported. Use the model as it was before ONNX Runtime optimised it.");
  Values parts;
  Expr bias_start;
  for (int i = 0; i < 3; ++i) {
    Value part = unpacked(c, i);
    if (i == 0 || part.rank() != 4) {
      if (c.has_input(3)) part = part + narrow(c.input(3), 0, bias_start, part.size(-1));
      bias_start = bias_start + part.size(-1);
      part = split_heads(part, c.integer("num_heads"));
    }
    parts.push_back(i > 0 && c.has_input(5 + i) ? ops::concat({c.input(5 + i), part}, 2) : part);
  }
  if (c.flag("unidirectional")) {
    // With other counts, nothing defines which keys come before a query.
    const Expr& queries = parts[0].size(2);
    const Expr new_keys = parts[1].size(2) - (c.has_input(6) ? c.input(6).size(2) : 0);
    c.builder().require_equal(ops::is_positive(queries - 1) * (new_keys - queries), 0,
                              "unidirectional needs a single query, or one new key for each: use a mask instead");
  }
  return {masked_attention(c, parts[0], parts[1], parts[2], c.optional_input(4), c.optional_input(5)), parts[1],
          parts[2]};
}

Values skip_layer_norm(const Call& c) {
  const double epsilon = c.real("epsilon", kEpsilon);
  const Value total = plus_input(c, c.input(0), 4) + c.input(1);
  const ops::Moments found = moments(total, {-1});
  return {layer_norm(total, {-1}, {c.input(2), c.optional_input(3)}, epsilon), found.mean,
          1 / sqrt(found.variance + epsilon), total};
}

Items skip_rms_norm(const Call& c) {
  const Value total = plus_input(c, c.input(0), 3) + c.input(1);
  return {rms_norm(total, {-1}, c.input(2), c.real("epsilon", kEpsilon)), {}, {}, total};
}

Value simplified_layer_norm(const Call& c) {
  c.ignore({"stash_type"});
  const Value x = c.input();
  const Ints axes = ops::axis_range(x.axis(c.integer("axis", -1)), x.rank());
  const Value scale = c.input(1);
  // The result has the scale's type, and is rounded only to that.
  const Value source = x.dtype() == scale.dtype() ? x : widen(x);
  return cast(rms_norm(source, axes, scale, c.real("epsilon", 1e-5F)), scale.dtype());
}

Values embed_layer_norm(const Call& c) {
  c.ignore({"mask_index_type"});
  const Value ids = c.input(0);
  Value total = take(c.input(2), ids, 0) +
                (c.has_input(8) ? take(c.input(3), c.input(8), 0) : narrow(c.input(3), 0, 0, ids.size(1)));
  if (c.has_input(1)) total = total + take(c.input(4), c.input(1), 0);
  const Value lengths = c.has_input(7) ? squeeze(sum(cast(equal(c.input(7), 1), DType::i32), {1}), {1})
                                       : ops::full(c.builder(), DType::i32, {ids.size(0)}, 0);
  return {layer_norm(total, {-1}, {c.input(5), c.input(6)}, c.real("epsilon", kEpsilon)), lengths, total};
}

Value fused_matmul(const Call& c) {
  const auto operand = [&](std::size_t position, std::string_view rows_first, std::string_view transposed) {
    const Value x = c.flag(rows_first) ? move_axis(c.input(position), 0, -2) : c.input(position);
    return c.flag(transposed) && x.rank() > 1 ? transpose(x) : x;
  };
  return gemm(operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB"), {}, c.real("alpha", 1));
}

}  // namespace

void add_microsoft(OperatorTable& table) {
  table.add("SimplifiedLayerNormalization", simplified_layer_norm, "ONNX Runtime's name for RMSNormalization.");
  table.add("com.microsoft.Attention", attention, "No rotary embedding, shared cache buffer or 4-D mask.");
  table.add("com.microsoft.BiasGelu", [](const Call& c) { return ops::map(Fn::gelu, {c.input(0) + c.input(1)}); });
  table.add("com.microsoft.EmbedLayerNormalization", embed_layer_norm);
  table.add("com.microsoft.FastGelu",
            [](const Call& c) { return ops::map(Fn::gelu_tanh, {plus_input(c, c.input(), 1)}); });
  table.add("com.microsoft.FusedMatMul", fused_matmul);
  table.add("com.microsoft.Gelu", [](const Call& c) { return ops::map(Fn::gelu, {c.input()}); });
  table.add("com.microsoft.GemmFastGelu",
            [](const Call& c) { return ops::map(Fn::gelu_tanh, {plus_input(c, matmul(c.input(0), c.input(1)), 2)}); });
  table.add("com.microsoft.MultiHeadAttention", multi_head_attention,
            "No shared cache buffer. `unidirectional` needs one query, or a new key for each.");
  table.add("com.microsoft.QuickGelu", [](const Call& c) { return swish(c.input(), c.real("alpha", 1.702F)); });
  table.add("com.microsoft.SkipLayerNormalization", skip_layer_norm);
  table.add("com.microsoft.SkipSimplifiedLayerNormalization", skip_rms_norm);
  table.add("com.microsoft.TransposeMatMul", fused_matmul);
}

}  // namespace isobit::onnx
