// Chooses which float32 tensors become 16-bit, by the rules in docs/numerics.md.
#include <algorithm>
#include <cmath>
#include <utility>

#include "canonical/match.hpp"
#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

/// What becomes of a float32 tensor. An operation takes the greatest of its operands' widths.
enum class Width : std::uint8_t {
  plain,   // float32, but harmless in 16 bits: inputs, most constants, and what is computed from these alone
  narrow,  // 16 bits
  wide,    // float32, because its range or its precision may need that
};

/// Other inputs may make a tensor this many times larger than the samples of a calibration did.
constexpr float kHeadroom = 4;

/// A smaller table may hold coordinates or counts, and saves little memory in 16 bits.
constexpr std::int64_t kSmallestEmbedding = 1 << 16;

float largest_value(DType half) { return half == DType::bf16 ? 0x1.fep127F : 65504; }

bool fits(const Tensor& constant, DType half) {
  double largest = 0;
  for (std::int64_t i = 0, count = constant.elements(); i < count; ++i) {
    const double magnitude = std::abs(constant.dtype == DType::f32 ? constant.as<float>()[i] : real_at(constant, i));
    if (magnitude > largest && std::isfinite(magnitude)) largest = magnitude;
  }
  return largest <= largest_value(half) && (half == DType::bf16 || largest == 0 || largest >= 0x1p-14F);
}

bool is_product(Op op) { return op == Op::matmul || op == Op::conv; }

/// Scores to which a float32 input was added, summed again without rounding. Such a mask may hold the lowest float,
/// which 16 bits would make -inf, and then a row that is all masked would give NaN.
Id unrounded_masking(Builder& b, InputFree& input_free, Id scores, int depth = 4) {
  const Id base = ir::base_of(b, scores);
  if (depth == 0 || !b[base].is(Fn::add) || !is_half(b.dtype(base))) return scores;
  std::vector<Id> terms = b[base].inputs;
  bool masked = false;
  for (Id& term : terms) {
    term = unrounded_masking(b, input_free, term, depth - 1);
    const Op source = b[ir::base_of(b, term)].op;
    masked = masked || (b.dtype(term) == DType::f32 && !input_free.contains(b, term) && !is_product(source));
  }
  return masked ? ir::replay_views(b, scores, base, b.map(Fn::add, terms, DType::f32)) : scores;
}

class Assigner {
 public:
  Assigner(const ir::Graph& graph, Precision precision, const Peaks* peaks, const Calibration* calibration)
      : graph_(graph),
        peaks_(peaks),
        calibration_(calibration),
        precision_(precision),
        lowering_(narrows_floats(precision)),
        half_(precision == Precision::bf16 ? DType::bf16 : DType::f16),
        widths_(graph.nodes.size()),
        holds_integers_(graph.nodes.size()),
        holds_sums_(graph.nodes.size()) {}

  Id operator()(Builder& b, Node node, Id id) {
    std::size_t position = 0;
    ir::rewrite_bodies(node, [&](const ir::Graph& body) {
      return assign_precision(body, precision_, peaks_ != nullptr ? &peaks_->bodies.at(id)[position++] : nullptr,
                              calibration_);
    });
    holds_integers_[id] = holds_integers(graph_[id]);
    holds_sums_[id] = holds_quantised_sums(graph_[id]);
    if (holds_sums_[id] || is_quantised(node.dtype)) return b.add(std::move(node));
    if (precision_ == Precision::tf32 && is_product(node.op)) ir::sum_order_of(node).allows_tf32 = suits_tf32(id);
    if (lowering_ && is_float(node.dtype) && !varies(id)) widths_[id] = width_without_inputs(id);
    DType operand_type = node.dtype;
    if (lowering_ && node.dtype == DType::f32 && varies(id)) {
      widths_[id] = width_of(id);
      if (widths_[id] == Width::narrow) {
        operand_type = calibrate(id) ? DType::f32 : half_;
        if (widths_[id] == Width::narrow) node.dtype = half_;
      }
    }
    convert_operands(b, node, graph_[id], operand_type);
    if (is_product(node.op)) {
      const DType stored = std::exchange(node.dtype, DType::f32);
      return b.cast(b.add(std::move(node)), stored);
    }
    if (lowering_ && node.op == Op::softmax) node.inputs[0] = unrounded_masking(b, new_input_free_, node.inputs[0]);
    if (node.is(Fn::add)) add_bias_before_rounding(b, node, graph_[id]);
    if (node.op == Op::map && ir::has_coarse_form(node.fn)) activate_before_rounding(b, node, graph_[id]);
    return b.add(std::move(node));
  }

 private:
  [[nodiscard]] bool is_constant(Id id) const { return graph_[ir::base_of(graph_, id)].op == Op::constant; }

  [[nodiscard]] bool varies(Id id) const { return !input_free_.contains(graph_, id); }

  [[nodiscard]] bool is_embedding(const Node& node) const {
    if (node.op != Op::gather || !is_constant(node.inputs[0])) return false;
    const bool takes_rows = graph_[node.inputs[0]].shape.size() > node.inputs.size() - 1;
    return takes_rows && graph_[ir::base_of(graph_, node.inputs[0])].data.elements() >= kSmallestEmbedding;
  }

  /// Whether a float is an input's integers, at most scaled or shifted, like the positions of a rotary embedding.
  [[nodiscard]] bool holds_integers(const Node& node) const {
    if (node.inputs.empty() || !is_float(node.dtype)) return false;
    const DType source = graph_[node.inputs[0]].dtype;
    if (node.is(Fn::cast) && !is_float(source)) return size_of(source) > 1 && varies(node.inputs[0]);
    const bool is_affine = node.op == Op::map && ir::is_among(node.fn, {Fn::cast, Fn::add, Fn::sub, Fn::mul, Fn::div});
    if (!is_affine && !ir::is_view(node.op)) return false;
    return std::ranges::any_of(node.inputs, [&](Id input) { return holds_integers_[input]; }) &&
           std::ranges::all_of(node.inputs, [&](Id input) { return holds_integers_[input] || !varies(input); });
  }

  /// Whether a tensor is a quantised product before its last scale, which stays as it is.
  [[nodiscard]] bool holds_quantised_sums(const Node& node) const {
    if (is_product(node.op)) return is_quantised(graph_[node.inputs[0]].dtype);
    const bool passes_on = ir::is_view(node.op) || (node.keep_fp32 && (node.is(Fn::sub) || node.is(Fn::mul)));
    return passes_on && std::ranges::any_of(node.inputs, [&](Id input) { return holds_sums_[input] && varies(input); });
  }

  [[nodiscard]] bool suits_tf32(Id id) const {
    const Node& node = graph_[id];
    return node.dtype == DType::f32 && !node.keep_fp32 && varies(id) &&
           std::ranges::none_of(node.inputs, [&](Id input) { return node.op == Op::matmul && holds_integers_[input]; });
  }

  [[nodiscard]] bool can_leave_the_range(const Node& node) const {
    if (node.op == Op::reduce || node.op == Op::scan || node.op == Op::scatter)
      return node.fn == Fn::add || node.fn == Fn::mul;
    if (node.is(Fn::cast)) return size_of(graph_[node.inputs[0]].dtype) > 1;
    // Whether two views show the same elements may depend on the sizes.
    if (node.is(Fn::mul)) return ir::base_of(graph_, node.inputs[0]) == ir::base_of(graph_, node.inputs[1]);
    if (node.is(Fn::div)) return varies(node.inputs[1]);
    return node.is(Fn::exp) || node.is(Fn::expm1) || node.is(Fn::pow) || node.is(Fn::bitcast) || node.op == Op::result;
  }

  [[nodiscard]] Width widest_operand(const Node& node) const {
    Width width = Width::plain;
    for (const Id input : node.inputs) width = std::max(width, widths_[input]);
    return width;
  }

  /// Such a tensor is never narrow. It is treated as the constant that it would be with fixed sizes.
  [[nodiscard]] Width width_without_inputs(Id id) const {
    const Node& node = graph_[id];
    if (node.op == Op::constant) return fits(node.data, half_) ? Width::plain : Width::wide;
    const bool is_bounded = node.op == Op::softmax || node.op == Op::layer_norm ||
                            (node.op == Op::map && ir::is_among(node.fn, {Fn::sin, Fn::cos, Fn::tanh, Fn::sigmoid}));
    return is_bounded ? Width::plain : widest_operand(node);
  }

  [[nodiscard]] Width width_of(Id id) const {
    const Node& node = graph_[id];
    if (node.keep_fp32 || can_leave_the_range(node)) return Width::wide;
    if (node.is(Fn::fma) && holds_sums_[node.inputs[0]]) return Width::narrow;
    if (node.op == Op::copy) return Width::plain;  // as the input of a body that is not inlined
    if (ir::multiplies(node.op) || node.op == Op::layer_norm || is_embedding(node)) {
      const auto needs_float32 = [&](Id input) {
        return varies(input) ? node.op == Op::matmul && holds_integers_[input] : widths_[input] == Width::wide;
      };
      const std::span operands = std::span(node.inputs).first(std::min<std::size_t>(node.inputs.size(), 3));
      return std::ranges::any_of(operands, needs_float32) ? Width::wide : Width::narrow;
    }
    return node.op == Op::softmax ? Width::narrow : widest_operand(node);
  }

  /// Widens a narrow node if the samples call for it. Returns whether its operands must be float32.
  /// Only its own tensors decide, so the choice does not depend on the rest of the graph.
  bool calibrate(Id id) {
    if (peaks_ == nullptr) return false;
    const Node& node = graph_[id];
    const float result = peaks_->by_node[id];
    float operands = 0;
    if (is_product(node.op) || node.op == Op::attention) {
      for (const Id input : std::span(node.inputs).first(node.op == Op::attention ? 3 : 2))
        operands = std::max(operands, peaks_->by_node[ir::base_of(graph_, input)]);
    }
    const float limit = largest_value(half_) / kHeadroom;
    const float peak = std::max(result, operands);
    if (peak <= limit) return false;
    if (node.origin >= 0) calibration_->on_kept(graph_.origins[node.origin], peak);
    // A product sums in float32, so it can keep that result and still multiply 16-bit operands on tensor cores.
    if (result > limit || !is_product(node.op)) widths_[id] = Width::wide;
    return operands > limit || !is_product(node.op);
  }

  /// Maps, reductions and normalisations take any mix of float32 and 16 bits. The others need matching operands.
  void convert_operands(Builder& b, Node& node, const Node& original, DType operand_type) const {
    const bool keeps_types = ir::has_results(node.op) || node.op == Op::copy || node.is(Fn::bitcast);
    const bool rounds_parameters = node.op == Op::layer_norm && node.dtype != original.dtype;
    if (ir::mixes_floats(node.op) && !keeps_types && !rounds_parameters) return;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const bool is_bias = node.op == Op::attention && i >= 3;
      if (graph_[original.inputs[i]].dtype != DType::f32 || is_bias) continue;
      if (rounds_parameters && (i == 0 || varies(original.inputs[i]))) continue;
      // Converting below the views converts a shared tensor once, and a broadcast before it is repeated.
      const Id base = ir::base_of(b, node.inputs[i]);
      node.inputs[i] = ir::replay_views(b, node.inputs[i], base, b.cast(base, keeps_types ? DType::f32 : operand_type));
    }
  }

  void add_bias_before_rounding(Builder& b, Node& node, const Node& original) const {
    for (const int side : {0, 1}) {
      if (!is_product(graph_[ir::base_of(graph_, original.inputs[side])].op) || varies(original.inputs[1 - side]))
        continue;
      const Id rounded = ir::base_of(b, node.inputs[side]);
      if (b[rounded].is(Fn::cast))
        node.inputs[side] = ir::replay_views(b, node.inputs[side], rounded, b[rounded].inputs[0]);
    }
  }

  /// An activation takes a quantised product unrounded, which shortens the epilogue that bounds such a kernel.
  void activate_before_rounding(Builder& b, Node& node, const Node& original) const {
    const Node& scaled = graph_[ir::base_of(graph_, original.inputs[0])];
    const Id rounded = ir::base_of(b, node.inputs[0]);
    if (!scaled.is(Fn::fma) || !holds_sums_[scaled.inputs[0]] || !is_half(b.dtype(rounded))) return;
    Node exact = b[rounded];
    exact.dtype = DType::f32;
    node.inputs[0] = ir::replay_views(b, node.inputs[0], rounded, b.add(std::move(exact)));
  }

  const ir::Graph& graph_;
  const Peaks* peaks_;
  const Calibration* calibration_;
  Precision precision_;
  bool lowering_;
  DType half_;
  std::vector<Width> widths_;
  std::vector<bool> holds_integers_, holds_sums_;
  /// Of the given graph, and of the one that is built.
  mutable InputFree input_free_, new_input_free_;
};

}  // namespace

ir::Graph assign_precision(const ir::Graph& graph, Precision precision, const Peaks* peaks,
                           const Calibration* calibration) {
  ir::Graph result = ir::rewrite(graph, Assigner(graph, precision, peaks, calibration));
  for (std::size_t i = 0; i < result.outputs.size(); ++i) {
    const DType promised = graph[graph.outputs[i].id].dtype;
    Id& id = result.outputs[i].id;
    if (result[id].dtype == promised) continue;
    result.nodes.push_back({.op = Op::map,
                            .dtype = promised,
                            .shape = result[id].shape,
                            .inputs = {id},
                            .fn = Fn::cast,
                            .origin = result[id].origin});
    id = result.size() - 1;
  }
  return result;
}

}  // namespace isobit::canonical
