#include "check/quantisation.hpp"

#include <algorithm>
#include <numeric>

#include "ir/builder.hpp"
#include "reference/primitives.hpp"

namespace isobit::check {
namespace {

using ir::Fn;
using ir::Op;

/// The samples of a calibration may reach this much further than the tensor at hand.
constexpr double kWiderRange = 2;
constexpr Format kE4M3{0x1p-3, 0x1p-6, 448, kFloat8};

Array number_like(const Array& x, double value) {
  return Array::filled(DType::f64, Ints(x.shape.size(), 1), reference::cell_of(value));
}
Array times(const Array& a, const Array& b) { return reference::map(Fn::mul, {a, b}, DType::f64); }

/// The variance of a rounding to one of `steps` steps on each side of 0, which span the largest magnitude along `axes`.
Array step_variance(const Array& x, const Ints& axes, double steps) {
  return times(reference::reduce(Fn::max, times(x, x), axes, DType::f64), number_like(x, 1 / (12 * steps * steps)));
}

Ints axes_from(std::size_t first, const Array& x) {
  Ints axes(x.shape.size() - first);
  std::iota(axes.begin(), axes.end(), static_cast<std::int64_t>(first));
  return axes;
}

Array activation_variance(const Array& x) {
  return reference::broadcast(step_variance(x, axes_from(0, x), 127 / kWiderRange), x.shape);
}

/// Calibration adds to each column what rounding its weights takes at the channels' means. That errs where the input is
/// far below them, as in padding or a row of zeros, by no more than rounding the weights does on average.
Array with_bias_correction(const Array& of_weights) {
  if (of_weights.elements() == 0) return of_weights;
  Ints positions = axes_from(0, of_weights);
  positions.pop_back();
  const double share = static_cast<double>(of_weights.shape.back()) / static_cast<double>(of_weights.elements());
  const Array mean =
      times(reference::reduce(Fn::add, of_weights, positions, DType::f64), number_like(of_weights, share));
  return reference::map(Fn::max, {of_weights, reference::broadcast(mean, of_weights.shape)}, DType::f64);
}

/// Whether a tensor is codes of one of these types, perhaps converted, centred, scaled or padded.
bool holds_codes(const ir::Graph& graph, ir::Id id, std::initializer_list<DType> types, int depth = 6) {
  const ir::Node& node = graph[ir::base_of(graph, id)];
  if (std::ranges::count(types, node.dtype) != 0) return true;
  if (depth == 0 || (!node.is(Fn::cast) && !node.is(Fn::sub) && !node.is(Fn::mul) && node.op != Op::pad)) return false;
  return std::ranges::any_of(node.inputs, [&](ir::Id input) { return holds_codes(graph, input, types, depth - 1); });
}

bool multiplies_codes(const ir::Graph& graph, ir::Id product, std::initializer_list<DType> types) {
  return std::ranges::all_of(graph[product].inputs, [&](ir::Id x) { return holds_codes(graph, x, types); });
}

/// An integer product takes the zero points' share from its sum in float32. That share may be as large as if every
/// activation were the largest, however small the result is.
Array zero_point_variance(const Computed& product) {
  const Array &x = product.operands[0], &weights = product.operands[1];
  const Array magnitudes = reference::map(Fn::abs, {x}, DType::f64);
  const Array peak = reference::broadcast(reference::reduce(Fn::max, magnitudes, axes_from(0, x), DType::f64), x.shape);
  const Array shares = product.interpreter.compute(product.id, {peak, reference::map(Fn::abs, {weights}, DType::f64)});
  const Array largest = reference::reduce(Fn::max, times(shares, shares), axes_from(0, shares), DType::f64);
  return times(largest, number_like(largest, kFloat32.relative_error() * kFloat32.relative_error()));
}

}  // namespace

bool multiplies_float8(const ir::Graph& graph, ir::Id product) { return multiplies_codes(graph, product, {kFloat8}); }

double float8_sum_variance(double total, double squares, double terms) {
  if (squares == 0) return 0;
  constexpr double kStep = 0x1p-13, kLongestChain = 128;
  const double chain = std::min(terms, kLongestChain);
  // Each term is truncated at the size of its chain's sum. As far as the terms have one sign, those losses add up.
  const double loss = chain * kStep / 4 * total, agreement = total * total / (terms * squares);
  return chain * kStep * kStep / 12 * squares + loss * loss * agreement;
}

Array quantised_product_variance(const Computed& product, Accumulation accumulation, const Array& squares) {
  const Array &x = product.operands[0], &weights = product.operands[1];
  const bool is_conv = product.interpreter.graph()[product.id].op == Op::conv;
  const bool is_quantised =
      is_conv ? accumulation == Accumulation::int8 : accumulation >= Accumulation::int8 && weights.shape.size() == 2;
  if (x.elements() == 0 || weights.elements() == 0 || squares.elements() == 0) return number_like(squares, 0);
  if (!is_quantised) {
    const bool has_bytes = multiplies_codes(product.interpreter.graph(), product.id, {DType::i8, DType::u8});
    return has_bytes ? zero_point_variance(product) : number_like(squares, 0);
  }
  if (accumulation == Accumulation::fp8)
    return times(with_bias_correction(squares),
                 number_like(squares, 2 * kE4M3.relative_error() * kE4M3.relative_error()));
  const Array by_column =
      step_variance(weights, is_conv ? axes_from(1, weights) : Ints{0}, accumulation == Accumulation::int4 ? 7.5 : 127);
  const auto multiply = [&](const Array& a, const Array& b) { return product.interpreter.compute(product.id, {a, b}); };
  Array of_weights = multiply(times(x, x), reference::broadcast(by_column, weights.shape));
  if (accumulation == Accumulation::int4) return of_weights;
  const Array of_activations = multiply(activation_variance(x), times(weights, weights));
  return reference::map(Fn::add, {with_bias_correction(of_weights), of_activations}, DType::f64);
}

std::optional<Array> residual_spread(const Computed& sum, Accumulation accumulation) {
  const ir::Graph& graph = sum.interpreter.graph();
  if (accumulation != Accumulation::int8 || sum.result.elements() == 0) return std::nullopt;
  const auto is_stored = [&](ir::Id input) { return graph[ir::base_of(graph, input)].op == Op::constant; };
  if (std::ranges::any_of(graph[sum.id].inputs, is_stored) ||
      std::ranges::count(graph.nodes, Op::conv, &ir::Node::op) == 0)
    return std::nullopt;
  const Array variance =
      reference::map(Fn::add, {activation_variance(sum.operands[0]), activation_variance(sum.operands[1])}, DType::f64);
  return reference::map(Fn::sqrt, {variance}, DType::f64);
}

}  // namespace isobit::check
