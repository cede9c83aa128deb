// The forms in which an attention is computed: as one kernel, in primitives, or as a choice by its open head size.
#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "canonical/attention_mask.hpp"
#include "canonical/passes.hpp"
#include "ir/attention.hpp"
#include "ops/control.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;

/// The largest head of each order. Larger ones are spelt out.
constexpr std::array<std::int64_t, 3> kLargestHeads{32, 128, 512};

Expr head_of(const Builder& b, const Node& node) { return max(b.shape(node.inputs[0]).back(), node.shape.back()); }

/// Both forms have the same bits. On a GPU the tuned products are faster, but they store every score, and a weight of 0
/// does not hide a value from them.
bool is_spelt_out(const Builder& b, const Node& node, bool keeps_float32_attention) {
  constexpr std::int64_t kMostKeys = 1024;
  const auto& attention = node.as<ir::attr::Attention>();
  const ir::AttentionInputs inputs(b, node);
  const bool hides = attention.order.hides_masked_keys && !inputs.biases.empty();
  if (keeps_float32_attention || hides || inputs.first_key || attention.cap != 0 || attention.empty_guard) return false;
  return !attention.order.hides_masked_keys || b.shape(node.inputs[1])[node.rank() - 2].bounds().high <= kMostKeys;
}

Id spell_out(Builder& b, const Node& node) {
  const auto& attention = node.as<ir::attr::Attention>();
  const ir::AttentionInputs inputs(b, node);
  const auto number = [&](double value) { return b.scalar(DType::f32, value); };
  const auto product = [&](Id left, Id right) {
    Node sum = b[b.matmul(left, right)];
    sum.dtype = DType::f32;
    ir::sum_order_of(sum) = {attention.order.summation, attention.order.chain_length};
    return b.add(std::move(sum));
  };
  const int last = node.rank() - 1;
  Id raw = product(node.inputs[0], b.permute(node.inputs[1], ir::moved_axis(node.rank(), last, last - 1)));
  Id scale = inputs.scale ? b.cast(*inputs.scale, DType::f32) : number(attention.scale);
  if (attention.cap != 0) {
    raw = b.map(Fn::tanh, {b.map(Fn::mul, {raw, b.map(Fn::div, {scale, number(attention.cap)})})});
    scale = number(attention.cap);
  }
  std::vector<Id> biases = inputs.biases;
  if (biases.size() == 2) biases = {b.map(Fn::add, biases, DType::f32)};
  Id scores = biases.empty() ? b.map(Fn::mul, {raw, scale}) : b.map(Fn::fma, {raw, scale, biases[0]}, DType::f32);
  if (attention.order.hides_masked_keys && !biases.empty()) {
    const Id is_masked = b.map(Fn::less_equal, {biases[0], number(masking_bias(DType::f32))});
    scores = b.map(Fn::select, {is_masked, biases[0], scores}, DType::f32);
  }
  Id weights = lower_softmax(b, scores, node.dtype);
  const auto zero_where = [&](Id condition) {
    return b.map(Fn::select, {condition, b.scalar(node.dtype, 0), weights});
  };
  if (attention.nan_guard) weights = zero_where(b.map(Fn::is_nan, {weights}));
  if (attention.empty_guard) {
    const Id largest = b.reduce(Fn::max, scores, {last});
    weights = zero_where(b.map(Fn::equal, {largest, number(-std::numeric_limits<double>::infinity())}));
  }
  return b.cast(product(weights, node.inputs[2]), node.dtype);
}

class Former {
 public:
  Former(const ir::Numerics& numerics, bool keeps_float32_attention)
      : numerics_(numerics), keeps_float32_attention_(keeps_float32_attention) {}

  /// With an order that is decided.
  Id add(Builder& b, Node node) const {
    const bool by_fma = node.as<ir::attr::Attention>().order.summation == ir::Summation::fma;
    return by_fma && is_spelt_out(b, node, keeps_float32_attention_) ? spell_out(b, node) : b.add(std::move(node));
  }

  /// Its heads have a fixed size that a kernel takes.
  Id add_fixed(Builder& b, Node node) const {
    ir::AttentionOrder& order = node.as<ir::attr::Attention>().order;
    const ir::Summation summation = order.summation;
    order = attention_order_for(b.shape(node.inputs[0]).back(), node.shape.back(), numerics_);
    order.summation = summation;
    return add(b, std::move(node));
  }

  /// Its heads are larger than those of the orders before `order`.
  Id add_open(Builder& b, const Node& node, std::size_t order = 0) const {
    if (order == kLargestHeads.size()) return spell_out(b, node);
    const Expr head = head_of(b, node);
    const std::int64_t largest = kLargestHeads.at(order);
    if (head.bounds().high <= largest) return add_padded(b, node, largest);
    if (head.bounds().low > largest) return add_open(b, node, order + 1);
    const auto body = [&](bool fits) {
      return [&, fits](ops::Body& inner) -> ops::Values {
        Node copy = node;
        for (Id& input : copy.inputs) input = inner.capture(ops::Value(b, input)).id();
        copy.shape = inner.builder().shape(copy.inputs[0]);
        copy.shape.back() = inner.builder().shape(copy.inputs[2]).back();
        return {{inner.builder(),
                 fits ? add_padded(inner.builder(), copy, largest) : add_open(inner.builder(), copy, order + 1)}};
      };
    };
    const ops::Value fits = less_equal(ops::full(b, DType::i64, {}, head), largest);
    return b.reshape(ops::branch(fits, body(true), body(false))[0].id(), node.shape);
  }

 private:
  /// Zeros at the end of a head change no sum.
  Id add_padded(Builder& b, Node node, std::int64_t size) const {
    const Expr width = std::exchange(node.shape.back(), size);
    for (Id& operand : std::span(node.inputs).first(3)) {
      Shape after(node.rank(), 0);
      after.back() = size - b.shape(operand).back();
      operand = b.pad(operand, Shape(node.rank(), 0), after, b.scalar(b.dtype(operand), 0));
    }
    const int last = node.rank() - 1;
    return b.slice_axis(add_fixed(b, std::move(node)), last, 0, width);
  }

  const ir::Numerics& numerics_;
  bool keeps_float32_attention_;
};

}  // namespace

ir::AttentionOrder attention_order_for(const Expr& depth, const Expr& width, const ir::Numerics& numerics) {
  const std::int64_t head = max(depth, width).bounds().high;
  ir::AttentionOrder order = head <= kLargestHeads[0]   ? numerics.narrow_attention
                             : head <= kLargestHeads[1] ? numerics.attention
                                                        : numerics.wide_attention;
  if (!ir::fits_attention(depth) || !ir::fits_attention(width)) order.key_block = ir::kUndecidedKeyBlock;
  return order;
}

Id add_attention(Builder& b, Node node, const ir::Numerics& numerics, bool keeps_float32_attention) {
  auto& attention = node.as<ir::attr::Attention>();
  if (const std::optional<Id> scale = ir::AttentionInputs(b, node).scale) {
    if (const std::optional<double> known = ir::uniform_value(b, *scale)) {
      attention.scale = *known;
      std::erase(node.inputs, *scale);
    }
  }
  const Former former(numerics, keeps_float32_attention);
  if (attention.order.key_block != ir::kUndecidedKeyBlock) return former.add(b, std::move(node));
  const bool is_fixed = ir::fits_attention(b.shape(node.inputs[0]).back()) && ir::fits_attention(node.shape.back());
  return is_fixed ? former.add_fixed(b, std::move(node)) : former.add_open(b, node);
}

bool has_open_heads(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return node.op == ir::Op::attention && !max(graph[node.inputs[0]].shape.back(), node.shape.back()).constant();
  });
}

}  // namespace isobit::canonical
