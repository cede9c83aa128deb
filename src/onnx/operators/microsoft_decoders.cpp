// What ONNX Runtime's builder of language models writes around their attention.
#include "base/errors.hpp"
#include "onnx/operators.hpp"
#include "ops/attention.hpp"
#include "ops/elementwise.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/normalisation.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

/// Rotates input 0 by the rows that `look_up` takes from the tables of cosines and sines, for [batch, length].
Value rotated(const Call& c, const std::function<Value(Value table)>& look_up) {
  if (c.flag("is_packed_batching")) fail("packed batches are not supported. Use a file of this model without them.");
  const Value given = c.input();
  const std::int64_t width = c.integer("rotary_embedding_dim", 0);
  const Expr pairs = width > 0 ? width / 2 : c.input(2).size(-1);
  std::int64_t heads = c.integer("num_heads", 0);
  if (heads == 0 && given.rank() == 3)
    heads = given.fixed_size(2) / ops::positive(2 * c.input(2).fixed_size(-1), "the size of a head");
  const auto rows = [&](std::size_t position) {
    return unsqueeze(look_up(narrow(c.input(position), 1, 0, pairs)), {1});
  };
  const Value y =
      rotate_pairs(given.rank() == 3 ? split_heads(given, heads) : given, rows(2), rows(3), c.flag("interleaved"));
  return given.rank() == 3 ? join_heads(y) : y;
}

Value rotary_embedding(const Call& c) {
  c.ignore({"scale"});  // ONNX Runtime does, too.
  Value positions = c.input(1);
  // A single number is the first position.
  if (positions.rank() < 2) positions = reshape(positions, {1, 1}) + ops::iota(c.builder(), c.input().size(-2));
  return rotated(c, [&](Value table) { return take(table, positions, 0); });
}

/// Each pair is rotated by the position in time, in height or in width.
Value multimodal_rotary_embedding(const Call& c) {
  const Ints sections = c.integers("mrope_section");
  if (sections.size() != 3) reject("mrope_section must have three entries");
  for (const std::int64_t section : sections) ops::in_range(section, 0, kLargestSize, "a section");
  const bool takes_turns = c.flag("mrope_layout");
  const double scale = c.real("scale", 1);
  return rotated(c, [&](Value table) {
    const Value pair = ops::iota(c.builder(), table.size(1));
    const auto takes = [&](int source) {
      if (takes_turns) return equal(pair % 3, source) & less(pair, 3 * sections[source]);
      return less_equal(sections[0] + (source == 2 ? sections[1] : 0), pair);
    };
    const auto rows = [&](int source) { return take(table, pick(c.input(1), 0, source), 0); };
    const Value chosen = select(takes(2), rows(2), select(takes(1), rows(1), rows(0)));
    return scale == 1 ? chosen : chosen * scale;
  });
}

Value gated_rms_norm(const Call& c) {
  const Fn gate = c.choice<Fn>("activation", {{"silu", Fn::silu}, {"swish", Fn::silu}, {"sigmoid", Fn::sigmoid}});
  return rounded_once(c.input(), [&](Value x) {
    const Value heads = reshape_axes(x, x.rank() - 1, x.rank(), {-1, c.input(1).size(0)});
    const Value normed = rms_norm(heads, {-1}, c.input(1), c.real("epsilon", 1e-5F));
    return reshape(normed, x.shape()) * ops::map(gate, {widen(c.input(2))});
  });
}

Value gated_add(const Call& c) {
  const Value gate = c.has_input(3) ? ops::map(Fn::sigmoid, {matmul(c.input(2), c.input(3))}) : c.input(2);
  return c.input(0) + c.input(1) * gate;
}

Values linear_attention_gate(const Call& c) {
  Values gates{rounded_once(c.input(), [&](Value a) { return c.input(2) * softplus(a + c.input(1)); })};
  if (c.has_input(3)) gates.push_back(ops::map(Fn::sigmoid, {c.input(3)}));
  return gates;
}

Value swiglu(const Call& c, Value gate, Value up) {
  const double limit = c.real("swiglu_limit", ops::kInfinity);
  const double alpha = c.real("activation_alpha", 1);
  const Value opened =
      c.flag("swiglu_limit_after_activation") ? minimum(swish(gate, alpha), limit) : swish(minimum(gate, limit), alpha);
  return opened * (clamp(up, -limit, limit) + c.real("activation_beta", 0));
}

Value mixture_of_experts(const Call& c) {
  c.ignore({"activation_alpha", "activation_beta", "swiglu_limit"});
  if (c.flag("use_sparse_mixer")) fail("the sparse mixer is not supported. Use a file of this model without it.");
  c.note("MoE runs every expert on every token, and so takes the time of a dense model with as many weights");
  // With a result for each expert and token.
  const auto project = [&](Value x, std::size_t weights) {
    const Value y = matmul(x, transpose(c.input(weights)));
    return c.has_input(weights + 1) ? y + unsqueeze(c.input(weights + 1), {1}) : y;
  };
  const Value tokens = reshape(c.input(), {-1, c.input().size(-1)});
  Value hidden = project(tokens, 2);
  OptionalValue up = c.has_input(6) ? OptionalValue(project(tokens, 6)) : std::nullopt;
  if (const std::int64_t fusion = c.integer("swiglu_fusion", 0); fusion != 0) {
    const Expr half = floordiv(hidden.size(-1), 2);
    const std::int64_t step = fusion == 1 ? 2 : 1;
    up = narrow(hidden, -1, fusion == 1 ? 1 : half, half, step);
    hidden = narrow(hidden, -1, 0, half, step);
  }
  if (c.text("activation_type", "") == "swiglu") {
    if (!up) reject("swiglu has no second projection");
    hidden = swiglu(c, hidden, *up);
  } else {
    using Activation = Value (*)(Value);
    const Activation gelu = [](Value x) { return ops::map(Fn::gelu_tanh, {x}); };
    hidden = c.choice<Activation>("activation_type", {{"relu", ops::relu},
                                                      {"relu2", [](Value x) { return relu(x) * relu(x); }},
                                                      {"gelu", gelu},
                                                      {"geglu", gelu},
                                                      {"silu", [](Value x) { return ops::map(Fn::silu, {x}); }},
                                                      {"identity", [](Value x) { return x; }}})(hidden);
    if (up) hidden = hidden * *up;
  }
  const Value results = project(hidden, 4);

  const Value scores = reshape(c.input(1), {tokens.size(0), results.size(0)});
  const ops::TopK best = top_k(scores, ops::positive(c.integer("k", 1), "k"), 1, true);
  const Value shares =
      c.flag("normalize_routing_weights") ? softmax(best.values, 1) : take_along(softmax(scores, 1), best.indices, 1);
  const Value chosen = gather(results, {best.indices, positions(best.indices, 0)});
  return reshape(sum(chosen * unsqueeze(shares, {2}), {1}), c.input().shape());
}

/// An operator that ONNX has since taken over, without what only ONNX Runtime's has.
Items as_standard(const Call& c, std::string_view type) {
  if (c.integer("state_window", 0) != 0 || c.flag("channels_last") || c.integer("ndim", 1) != 1)
    fail("windows of states and other layouts are not supported. Use a file of this model without them.");
  return operators().find("", type)->translate(c);
}

}  // namespace

void add_microsoft_decoders(OperatorTable& table) {
  table.add(
      "com.microsoft.CausalConvWithState", [](const Call& c) { return as_standard(c, "CausalConvWithState"); },
      "As ONNX's own.");
  table.add("com.microsoft.GatedAdd", gated_add);
  table.add("com.microsoft.GatedRMSNorm", gated_rms_norm);
  table.add(
      "com.microsoft.LinearAttention", [](const Call& c) { return as_standard(c, "LinearAttention"); },
      "As ONNX's own.");
  table.add("com.microsoft.LinearAttentionGate", linear_attention_gate);
  table.add("com.microsoft.MRotaryEmbedding", multimodal_rotary_embedding, "No packed batches.");
  table.add("com.microsoft.MoE", mixture_of_experts,
            "Runs every expert on every token, then selects. No sparse mixer.");
  table.add("com.microsoft.RotaryEmbedding", rotary_embedding, "No packed batches.");
}

}  // namespace isobit::onnx
