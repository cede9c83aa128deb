#include "canonical/quantiser.hpp"

#include <cmath>
#include <numeric>

#include "base/text.hpp"
#include "ir/weight_blocks.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Graph;
using ir::Id;
using ir::Node;
using ir::Op;
using ops::Value;

/// A shorter sum gains nothing, and may be one of coordinates.
constexpr std::int64_t kFewestTerms = 16;
constexpr std::int64_t kWeightBlock = 32;
/// The rows of a matmul get scales of their own if a fixed one would have steps of more than this much of their root
/// mean square.
constexpr double kCoarsestFixedStep = 1.0 / 16;

struct Weights {
  Value codes, scale;
  ops::OptionalValue zero{};
};

Weights by_column(const Node& product, Value weights, DType dtype) {
  const Ints summed = product.op == Op::conv ? ops::axis_range(1, weights.rank()) : Ints{0};
  const Value peak = reduce(Fn::max, abs(weights), summed);
  const Value scale = select(equal(peak, 0), 1, peak / reach_of(dtype));
  return {ops::map(Fn::div, {weights, scale}, dtype), scale};
}

/// The range of each block gives its codes, and least squares then give the scale that suits those best.
Weights by_block(Value weights) {
  const std::int64_t length = std::gcd(weights.fixed_size(0), kWeightBlock);
  const Value blocks = reshape_axes(weights, 0, 1, {-1, length});
  const Value lowest = minimum(reduce(Fn::min, blocks, {1}), 0);
  const Value step = maximum((maximum(reduce(Fn::max, blocks, {1}), 0) - lowest) / 15, 0x1p-100);
  const Value zero = ops::map(Fn::round, {-lowest / step});
  const Value codes = clamp(ops::map(Fn::round, {blocks / step}) + zero, 0, 15);
  const Value centred = codes - zero;
  return {codes, sum(blocks * centred, {1}) / maximum(sum(centred * centred, {1}), 1), zero};
}

Weights quantised_weights(Builder& b, const Node& product, Id weights, Quantize type) {
  const ops::KeepFloat32 exact(b);
  const Value real = widen(Value(b, weights));
  return type == Quantize::int4 ? by_block(real) : by_column(product, real, type == Quantize::fp8 ? kFloat8 : kQInt8);
}

Value finite_part(Value x) { return select(less(abs(widen(x)), ops::kInfinity), widen(x), 0); }

/// What rounding a product's weights takes from each column of its result, where the input's channels are `means`.
Value lost_bias(const Node& product, Value weights, const Weights& rounded, Value means) {
  const ops::KeepFloat32 exact(weights.builder());
  const Value errors = widen(weights) - cast(rounded.codes, DType::f32) * rounded.scale;
  if (product.op == Op::matmul) return reshape(sum(errors * unsqueeze(means, {1}), {0}), {-1});
  const std::int64_t groups = product.as<ir::attr::Conv>().groups;
  const Expr& channels = weights.size(-1);
  const Value by_group = reshape(errors, {groups, -1, isobit::product(weights.sizes(1, weights.rank() - 1)), channels});
  return reshape(sum(sum(by_group, {2}) * reshape(means, {groups, 1, 1, channels}), {3}), {-1});
}

bool has_taps(const Graph& graph, const Node& product) {
  const Shape& filter = graph[product.inputs[1]].shape;
  return product.op == Op::conv && isobit::product(std::span(filter).subspan(1, filter.size() - 2)) != 1;
}

}  // namespace

Id rounded_weights(Builder& b, const Node& product, Id weights, Quantize type) {
  const auto [codes, scale, zero] = quantised_weights(b, product, weights, type);
  return reshape((zero ? codes - *zero : codes) * scale, b.shape(weights)).id();
}

Graph with_summary(const Graph& graph, const std::function<void(Builder&, Id, Id, std::vector<Id>&)>& visit) {
  Builder b(graph);
  for (const ir::Requirement& requirement : graph.requirements)
    b.require_nonnegative(requirement.nonnegative, requirement.message);
  std::vector<Id> copies(graph.nodes.size());
  for (const auto& [name, id] : graph.inputs) copies[id] = b.input(name, graph[id].dtype, graph[id].shape);
  std::vector<Id> parts;
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    for (Id& input : node.inputs) input = copies[input];
    b.continue_origin(node);
    if (node.op != Op::input) copies[id] = b.add(std::move(node));
    visit(b, id, copies[id], parts);
  }
  b.output("", b.concat(parts, 0));
  return std::move(b).finish();
}

Id total_of(Builder& b, Fn fn, Id x) {
  // One axis at a time leaves many outputs for the threads to share.
  for (int axis = b.rank(x) - 1; axis >= 0; --axis) x = b.reduce(fn, x, {axis});
  return b.reshape(x, {1});
}

Quantiser::Quantiser(const Graph& graph, Quantize type, const SampleRunner& run) : graph_(graph), type_(type) {
  find_layers(static_cast<bool>(run));
  if (!run || type == Quantize::int4 || layers_.empty()) return;
  find_skips();
  measure(run);
  const auto lacks_a_scale = [&](Id layer) { return graph_[layer].op == Op::conv && !has_fixed_scale(layer); };
  uncalibrated_ = static_cast<int>(std::erase_if(layers_, lacks_a_scale));
}

void Quantiser::find_layers(bool has_samples) {
  InputFree input_free;
  for (Id id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    if ((node.op != Op::matmul && node.op != Op::conv) || node.keep_fp32 || ir::has_weight_blocks(node)) continue;
    const Node& weights = graph_[node.inputs[1]];
    if (is_quantised(weights.dtype) || !input_free.contains(graph_, node.inputs[1]) || input_free.contains(graph_, id))
      continue;
    if (node.op == Op::conv) {
      const bool suits = type_ == Quantize::int8 && node.as<ir::attr::Conv>().terms != ir::TermOrder::thin_groups;
      if (suits && has_samples) layers_.push_back(id);
      if (suits && !has_samples) ++uncalibrated_;
    } else if (weights.rank() == 2 && weights.shape[0].bounds().high >= kFewestTerms) {
      if (type_ != Quantize::int4 || weights.shape[0].constant().value_or(1) % ir::kShortestWeightBlock == 0)
        layers_.push_back(id);
    }
  }
}

/// Of the two operands of a sum, the one after more products is the branch, and the other skips it.
void Quantiser::find_skips() {
  constexpr Id kNone = -1;
  InputFree input_free;
  std::vector<int> depth(graph_.nodes.size());
  std::vector<Id> conv(graph_.nodes.size(), kNone);  // of which it is an elementwise function
  for (Id id = 0; id < graph_.size(); ++id) {
    const Node& node = graph_[id];
    std::vector<Id> sources;
    for (const Id input : node.inputs) {
      depth[id] = std::max(depth[id], depth[input] + (ir::multiplies(node.op) ? 1 : 0));
      if (!input_free.contains(graph_, input)) sources.push_back(conv[input]);
    }
    if (node.op == Op::conv && std::ranges::binary_search(layers_, id)) conv[id] = id;
    if (sources.empty() || (node.op != Op::map && !ir::is_view(node.op))) continue;
    if (std::ranges::count(sources, sources[0]) == std::ssize(sources)) conv[id] = sources[0];
    if (!node.is(Fn::add) || node.keep_fp32 || sources.size() != 2 || sources[0] == sources[1]) continue;
    for (const int side : {0, 1}) {
      const Id skip = node.inputs[side], branch = node.inputs[1 - side];
      if (conv[branch] != kNone && depth[skip] > 0 && depth[skip] <= depth[branch]) skips_.emplace(id, side);
    }
  }
}

void Quantiser::measure(const SampleRunner& run) {
  for (const Id layer : layers_) ranges_[ir::base_of(graph_, graph_[layer].inputs[0])];
  for (const auto& [sum, side] : skips_) ranges_[ir::base_of(graph_, graph_[sum].inputs[side])];
  for (const Id layer : layers_) {
    const std::int64_t channels = graph_[graph_[layer].inputs[0]].shape.back().constant().value_or(0);
    if (channels > 0) channel_sums_[layer].resize(channels + 1);
  }
  const auto add_totals = [&](Builder& b, Id old, Id id, std::vector<Id>& parts) {
    if (channel_sums_.contains(old)) {
      const Value rows = reshape(finite_part({b, b[id].inputs[0]}), {-1, std::ssize(channel_sums_.at(old)) - 1});
      parts.insert(parts.end(), {reshape(sum(rows, {0}), {-1}).id(), ops::full(b, DType::f32, {1}, rows.size(0)).id()});
    }
    if (!ranges_.contains(old)) return;
    const Value x = finite_part({b, id});
    parts.insert(parts.end(),
                 {total_of(b, Fn::min, x.id()), total_of(b, Fn::max, x.id()), total_of(b, Fn::add, (x * x).id()),
                  ops::full(b, DType::f32, {1}, product(x.shape())).id()});
  };
  for (const Tensor& totals : run(with_summary(graph_, add_totals), SIZE_MAX)) {
    const float* next = totals.as<float>();
    for (Id id = 0; id < graph_.size(); ++id) {
      if (channel_sums_.contains(id)) {
        for (double& total : channel_sums_.at(id)) total += *next++;
      }
      if (!ranges_.contains(id)) continue;
      Range& range = ranges_.at(id);
      range = {std::min(range.lowest, next[0]), std::max(range.highest, next[1]), range.squares + next[2],
               range.count + next[3]};
      next += 4;
    }
  }
}

std::optional<Id> Quantiser::channel_means(Builder& b, Id layer) const {
  const auto found = channel_sums_.find(layer);
  if (found == channel_sums_.end() || found->second.back() == 0) return std::nullopt;
  const std::vector<double>& sums = found->second;
  const Tensor means = Tensor::allocate(DType::f32, {std::ssize(sums) - 1});
  for (std::int64_t i = 0; i < means.elements(); ++i)
    set_real(means, i, std::isfinite(sums[i]) ? sums[i] / sums.back() : 0);
  return b.constant(means);
}

std::optional<Steps> Quantiser::steps_for(Id x, bool is_symmetric) const {
  const auto found = ranges_.find(ir::base_of(graph_, x));
  if (found == ranges_.end()) return std::nullopt;
  const Range& range = found->second;
  const float peak = std::max(-range.lowest, range.highest);
  const float step = range.highest / 255 - range.lowest / 255;
  if (!std::isnormal(step)) return std::nullopt;
  // Floats lose nothing by leaving room for larger inputs.
  if (type_ == Quantize::fp8) return Steps{kFloat8, peak / static_cast<float>(reach_of(kFloat8) / 4)};
  if (is_symmetric && range.lowest < 0) return Steps{kQInt8, peak / static_cast<float>(reach_of(kQInt8))};
  return Steps::of_bytes(step, std::nearbyint(0 - range.lowest / step));
}

bool Quantiser::has_fixed_scale(Id layer) const {
  const Id x = graph_[layer].inputs[0];
  const std::optional<Steps> steps = steps_for(x, false);
  if (!steps || graph_[layer].op == Op::conv || type_ == Quantize::fp8) return steps.has_value();
  const Range& range = ranges_.at(ir::base_of(graph_, x));
  return steps->scale <= kCoarsestFixedStep * std::sqrt(range.squares / range.count);
}

Id Quantiser::add(Builder& b, QuantisedBuilder& quantised, Node node, Id old) const {
  for (auto [skip, end] = skips_.equal_range(old); skip != end; ++skip) {
    Id& x = node.inputs[skip->second];
    if (const std::optional<Steps> steps = steps_for(graph_[old].inputs[skip->second], false))
      x = quantised.dequantise(quantised.quantise(x, *steps), b.dtype(x));
  }
  if (!std::ranges::binary_search(layers_, old)) return quantised.add(std::move(node));

  const Weights weights = quantised_weights(b, node, node.inputs[1], type_);
  const auto& [codes, scale, zero] = weights;
  if (zero) {
    const Shape& shape = b.shape(node.inputs[1]);
    node.inputs[0] = b.reshape(node.inputs[0], ops::joined({node.shape.begin(), node.shape.end() - 1}, {shape[0]}));
    return b.add(ir::with_weight_blocks(b, node, reshape(codes, shape).id(), 4, squeeze(scale, {1}).id(),
                                        squeeze(*zero, {1}).id()));
  }
  // A zero point makes a convolution store its padding, which one with few channels does anyway.
  const bool pads = has_taps(graph_, graph_[old]) && node.as<ir::attr::Conv>().terms == ir::TermOrder::taps;
  const Quantised x = has_fixed_scale(old)
                          ? quantised.quantise(node.inputs[0], steps_for(graph_[old].inputs[0], pads).value())
                          : quantised.quantise_rows(node.inputs[0], codes.dtype());
  std::optional<Id> bias = channel_means(b, old);
  if (bias) bias = lost_bias(node, {b, node.inputs[1]}, weights, {b, *bias}).id();
  return quantised.product(node, x, {codes.id(), scale.id()}, bias);
}

Graph quantise(const Graph& graph, const Types& types, const Evaluator& evaluate, const SampleRunner& run) {
  const Quantiser quantiser(graph, types.quantize, run);
  if (quantiser.uncalibrated() > std::ssize(quantiser.layers())) {
    if (run)
      fail("on the samples of calibrate, most convolutions get only zeros, NaN and infinities. Pass typical inputs.");
    fail(R"(quantize="int8" needs samples to find the scales of convolutions. Pass some typical inputs as calibrate.)");
  }
  if (quantiser.layers().empty()) return graph;
  std::optional<QuantisedBuilder> quantised;
  Graph result = ir::rewrite(graph, [&](Builder& b, Node node, Id old) {
    if (!quantised) quantised.emplace(b);
    return quantiser.add(b, *quantised, std::move(node), old);
  });
  if (types.report) types.report(describe_quantisation(quantiser, result, types.quantize, evaluate, run));
  return result;
}

}  // namespace isobit::canonical
