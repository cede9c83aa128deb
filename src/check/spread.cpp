#include "check/spread.hpp"

#include <numbers>
#include <numeric>

#include "check/chain.hpp"
#include "check/quantisation.hpp"
#include "ir/builder.hpp"
#include "reference/primitives.hpp"

namespace isobit::check {
namespace {

using ir::Fn;
using ir::Op;
using reference::cell_of;
using reference::real_of;

/// Even a short product gets the error of a chain this much longer, for the algorithms that transform their operands.
constexpr double kExtraTerms = 64;
/// Winograd's F(4x4, 3x3), which many libraries use in float32, errs this many times more than one chain.
constexpr double kWinograd = 6;
/// The results of a scan share their errors, which so average out less, and a scatter may take its updates in any
/// order.
constexpr double kChainMargin = 2;
/// The error of a maths library, in roundings.
constexpr double kLibraryRoundings = 4;
/// That of Abramowitz and Stegun's formula 7.1.26 for erf, which oneDNN and so OpenVINO use, in roundings of 1.
constexpr double kErfRoundings = 6;
/// Below minus this, exp is 0 in float32.
constexpr double kFloat32Exponents = 104;

double square(double x) { return x * x; }
Array squared(const Array& x) { return reference::map(Fn::mul, {x, x}, x.dtype); }

/// `formula(result, other)` for each element. `other` broadcasts to the result.
template <class Formula>
Array combine(const Array& result, const Array& other, Formula formula) {
  const Array second = reference::dense(reference::broadcast(other, result.shape));
  Array spread = Array::allocate(result.dtype, result.shape);
  for (std::int64_t i = 0, count = result.elements(); i < count; ++i)
    spread.cells[i] = cell_of(formula(real_of(result.cells[i]), real_of(second.cells[i])));
  return spread;
}

/// The variance of a sum that is added in one chain, the worst of the usual orders, in units of one rounding's relative
/// variance. Its partial sums are a random walk from 0 to `total`, whose steps' squares add up to `squares`.
double chain_variance(double total, double squares, double terms, double roundings) {
  const double variance = roundings * (square(total) / 3 + squares / 6) + squares;
  // Equal terms are rounded the same way time after time, so their errors add up instead of cancelling.
  const bool equal_terms = square(total) > 0.99 * terms * squares;
  return equal_terms ? variance + square(roundings * total / 4) : variance;
}

/// Counts, such as the sum of a mask, are exact in any order.
bool is_count(double total, double squares) {
  return squares < 0x1p24 && total == std::trunc(total) && squares == std::trunc(squares);
}

Format operand_format(const ir::Graph& graph, ir::Id product, const Storage& storage) {
  const Format stored = storage.format(graph, product);
  const auto [precision, accumulation] = storage.numerics();
  const bool truncates = precision == Precision::tf32 || accumulation == Accumulation::tf32;
  return truncates && stored.dtype == DType::f32 ? kTensorFloat32 : stored;
}

bool suits_winograd(const Computed& node) {
  const ir::Node& product = node.interpreter.graph()[node.id];
  const Ints& filter = node.operands[1].shape;
  if (product.op != Op::conv || filter.size() != 4 || filter[1] != 3 || filter[2] != 3) return false;
  const ir::ConvGeometry geometry = ir::geometry_of(product);
  return geometry.groups == 1 && geometry.strides == Ints{1, 1};
}

Array product_spread(const Computed& node, const Storage& storage, bool with_operands) {
  const ir::Graph& graph = node.interpreter.graph();
  const auto terms = static_cast<double>(terms_of(node.interpreter, node.id));
  const Format operands = operand_format(graph, node.id, storage);
  const bool narrow = is_half(operands.dtype) && storage.numerics().accumulation == Accumulation::fp16;
  const double step =
      square(narrow ? kFloat16.relative_error() : kFloat32.relative_error() * (suits_winograd(node) ? kWinograd : 1));
  // Tensor cores round once for several terms.
  const double roundings = narrow ? terms / 4 : terms + kExtraTerms;
  const double operand_variance = with_operands ? 2 * square(operands.relative_error()) : 0;
  const Array squares = node.interpreter.compute(node.id, {squared(node.operands[0]), squared(node.operands[1])});
  const bool is_float8 = multiplies_float8(graph, node.id);
  const Array variance = combine(node.result, squares, [&](double total, double sum) {
    return step * chain_variance(total, sum, terms, roundings) + operand_variance * sum +
           (is_float8 ? float8_sum_variance(total, sum, terms) : 0);
  });
  const Array more = quantised_product_variance(node, storage.numerics().accumulation, squares);
  return combine(variance, more, [](double first, double second) { return std::sqrt(first + second); });
}

/// How many of the model's terms each term of a sum stands for. The formula of a pool may sum one axis at a time, where
/// others take the whole window in one chain.
double terms_summed_before(const reference::Interpreter& interpreter, ir::Id sum) {
  const ir::Graph& graph = interpreter.graph();
  if (!is_part_of(graph, sum, "AveragePool")) return 1;
  double terms = 1;
  for (ir::Id id = graph[sum].inputs[0]; graph[id].origin == graph[sum].origin && !graph[id].inputs.empty();
       id = graph[id].inputs[0]) {
    if (graph[id].op != Op::reduce) continue;
    const Ints shape = interpreter.shape_of(graph[id].inputs[0]);
    for (const std::int64_t axis : graph[id].as<ir::attr::Reduce>().axes) terms *= static_cast<double>(shape[axis]);
  }
  return terms;
}

Array sum_spread(const Computed& node, double rounding) {
  const Array x = reference::dense(node.operands[0]);
  // Adding 0 is exact, and terms are no less equal for the zeros of a mask or of padding among them.
  const Array terms =
      node.interpreter.compute(node.id, {combine(x, x, [](double a, double) { return a != 0 ? 1 : 0; })});
  const Array squares = node.interpreter.compute(node.id, {squared(x)});
  const double each = terms_summed_before(node.interpreter, node.id);
  Array spread = Array::allocate(node.result.dtype, node.result.shape);
  for (std::int64_t i = 0, count = spread.elements(); i < count; ++i) {
    const double total = real_of(node.result.cells[i]), sum = real_of(squares.cells[i]), n = real_of(terms.cells[i]);
    spread.cells[i] = cell_of(is_count(total, sum) ? 0 : rounding * std::sqrt(chain_variance(total, sum, n, n * each)));
  }
  return spread;
}

Array multiplication_spread(const Computed& node, const Format& format) {
  const Ints& axes = node.interpreter.graph()[node.id].as<ir::attr::Reduce>().axes;
  Ints order(node.result.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](std::int64_t axis) { return std::ranges::count(axes, axis) == 0; });
  const Array rows = reference::dense(reference::permuted(node.operands[0], order));
  Array spread = Array::allocate(node.result.dtype, node.result.shape);
  for (std::int64_t row = 0, count = spread.elements(); row < count; ++row) {
    const std::int64_t length = rows.elements() / count;
    Chain chain(Fn::mul, format, 1);
    for (const reference::Cell term : std::span(rows.cells + row * length, length)) chain.take(real_of(term));
    spread.cells[row] = cell_of(chain.spread());
  }
  return spread;
}

Array scan_spread(const Computed& node, const Format& format) {
  const Fn fn = node.interpreter.graph()[node.id].fn;
  const Array x = reference::dense(node.operands[0]);
  Array spread = Array::allocate(x.dtype, x.shape);
  for (std::int64_t start = 0, count = x.elements(); start < count; start += x.shape.back()) {
    Chain chain(fn, format, fn == Fn::mul ? 1 : 0);
    for (std::int64_t i = start; i < start + x.shape.back(); ++i) {
      chain.take(real_of(x.cells[i]));
      spread.cells[i] = cell_of(kChainMargin * chain.spread());
    }
  }
  return spread;
}

/// An element is stored, and so rounded to `format`, after each of its updates.
Array scatter_spread(const Computed& node, const Format& format) {
  const Array data = reference::dense(node.operands[0]), updates = reference::dense(node.operands[1]);
  Array spread = Array::filled(data.dtype, data.shape, cell_of(0));
  if (data.elements() == 0) return spread;
  const Array places = Array::allocate(DType::i64, data.shape);
  std::iota(places.cells, places.cells + places.elements(), 0);
  // A gather clamps the indices that a scatter drops, which can only allow more at the edges.
  const Array targets = reference::gather(places, std::span(node.operands).subspan(2), updates.shape);
  Ints order(updates.elements());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::int64_t update) { return targets.cells[update]; });
  for (auto next = order.begin(); next != order.end();) {
    const auto first = next;
    const std::int64_t target = targets.cells[*first];
    Chain chain(node.interpreter.graph()[node.id].fn, format, real_of(data.cells[target]));
    for (; next != order.end() && targets.cells[*next] == target; ++next) chain.take(real_of(updates.cells[*next]));
    if (next - first > 1) spread.cells[target] = cell_of(kChainMargin * chain.spread());
  }
  return spread;
}

/// All the elements of a row share the error of its sum, so it averages out less than that of other sums.
double row_roundings(std::int64_t terms) { return std::sqrt(static_cast<double>(terms)) + kLibraryRoundings; }

/// The errors of a transform's sums spread evenly over all frequencies. Unless the length is a power of 2, libraries
/// also round angles of up to that many half turns, in Bluestein's algorithm or in direct sums, which turns each
/// frequency.
Array transform_spread(const Computed& node, double rounding) {
  const std::int64_t length = node.result.shape.back(), rank = std::ssize(node.result.shape);
  const auto frequencies = static_cast<double>(length);
  const double unit =
      rounding * (std::has_single_bit(static_cast<std::uint64_t>(length)) ? row_roundings(length) / 2
                                                                          : std::numbers::pi * frequencies);
  const DType dtype = node.result.dtype;
  const Array powers = reference::reduce(Fn::add, squared(node.result), {rank - 2}, dtype);
  const Array spread = combine(powers, reference::reduce(Fn::add, powers, {rank - 1}, dtype),
                               [&](double own, double all) { return unit * std::sqrt(own + all / frequencies); });
  return reference::dense(reference::broadcast(spread, node.result.shape));
}

/// Each sample's position is rounded, which moves its weights by up to a rounding of the image's size. A mean also
/// sums its samples.
Array bins_spread(const Computed& node, double rounding) {
  const Array& x = node.operands[0];
  const double unit = rounding * (kLibraryRoundings + static_cast<double>(std::max(x.shape[1], x.shape[2])) / 2);
  const Array squares = node.interpreter.compute(node.id, {squared(x), node.operands[1], node.operands[2]});
  const Array bins = reference::dense(node.operands[2]);
  const bool sums = node.interpreter.graph()[node.id].fn != Fn::max;
  Array spread = Array::allocate(node.result.dtype, node.result.shape);
  for (std::int64_t i = 0, count = spread.elements(), each = spread.elements(1, 4); i < count; ++i) {
    const reference::Cell* region = bins.cells + i / each * 6;
    const double samples = real_of(region[2]) * real_of(region[5]), mean_square = real_of(squares.cells[i]);
    const double of_sum = sums && samples > 1
                              ? chain_variance(real_of(node.result.cells[i]), mean_square / samples, samples, samples)
                              : 0;
    spread.cells[i] = cell_of(std::sqrt(square(unit) * mean_square + square(rounding) * of_sum));
  }
  return spread;
}

Array layer_norm_spread(const Computed& node, double rounding) {
  const ir::Node& norm = node.interpreter.graph()[node.id];
  const Array& x = node.operands[0];
  const Array sums = reference::reduce(Fn::add, x, norm.as<ir::attr::LayerNorm>().axes, x.dtype);
  const std::int64_t count = x.elements() / std::max<std::int64_t>(sums.elements(), 1);
  const auto terms = static_cast<double>(count);
  // The squared mean over the variance: what is lost in centring, and in a variance that comes from the mean square.
  const Array offsets = combine(
      sums, reference::reduce(Fn::add, squared(x), norm.as<ir::attr::LayerNorm>().axes, x.dtype),
      [&](double sum, double squares) {
        const double mean = sum / terms;
        return square(mean) / (std::max(squares / terms - square(mean), 0.0) + norm.as<ir::attr::LayerNorm>().epsilon);
      });
  const double unit = rounding * row_roundings(count);
  const Array spread = combine(
      reference::layer_norm({x}, norm.as<ir::attr::LayerNorm>().axes, norm.as<ir::attr::LayerNorm>().epsilon), offsets,
      [&](double y, double offset) { return unit * std::sqrt(offset + 0.25 + square(y * (1 + offset) / 2)); });
  return node.operands.size() > 1 ? reference::map(Fn::mul, {spread, node.operands[1]}, x.dtype) : spread;
}

std::optional<Array> function_spread(const Computed& node, double rounding, double stored_rounding) {
  const double library = kLibraryRoundings * rounding;
  const auto by = [&](auto formula) { return combine(node.result, node.operands[0], formula); };
  const ir::Graph& graph = node.interpreter.graph();
  // oneDNN's softplus(x) is the sum of two terms as large as x, which cancel. The operand here is exp(-|x|).
  if (graph[node.id].is(Fn::log1p) && is_part_of(graph, node.id, "Softplus"))
    return by([&](double, double power) { return library / 2 * std::clamp(-std::log(power), 1.0, kFloat32Exponents); });
  switch (graph[node.id].fn) {
    // These are computed as a power of 2, whose exponent is rounded.
    case Fn::exp:
    case Fn::pow:
      return by(
          [&](double y, double) { return y == 0 ? 0 : y * (library + rounding * std::abs(std::log(std::abs(y)))); });
    // Fast forms of these are accurate beside 1, not beside their result.
    case Fn::tanh:
    case Fn::sigmoid:
    case Fn::expm1:
    case Fn::log:
    case Fn::log1p:
    case Fn::sin:
    case Fn::cos:
    case Fn::atan: return by([&](double y, double) { return library * std::max(std::abs(y), 0.5); });
    case Fn::erf: return by([&](double, double) { return kErfRoundings * rounding; });
    // x times a factor between 0 and 1, which may be a stored tensor.
    case Fn::gelu:
    case Fn::gelu_tanh:
    case Fn::silu: return by([&](double, double x) { return x * (library + stored_rounding) / 2; });
    // These may be a product with a reciprocal.
    case Fn::div:
    case Fn::sqrt: return by([&](double y, double) { return y == std::trunc(y) ? 0 : 2 * rounding * y; });
    default: return std::nullopt;
  }
}

}  // namespace

std::int64_t terms_of(const reference::Interpreter& interpreter, ir::Id product) {
  const ir::Node& node = interpreter.graph()[product];
  const Array right{.shape = interpreter.shape_of(node.inputs[1])};
  return node.op == Op::conv ? right.elements(1, right.shape.size()) : right.shape[right.shape.size() - 2];
}

std::optional<Array> spread_of(const Computed& node, const Storage& storage, bool with_operands) {
  const ir::Graph& graph = node.interpreter.graph();
  const ir::Node& own = graph[node.id];
  const Format computed = format_of(compute_type(storage.format(graph, node.id).dtype));
  const double rounding = computed.relative_error();
  const bool accumulates = own.fn == Fn::add || own.fn == Fn::mul;
  switch (own.op) {
    case Op::matmul:
    case Op::conv:
      return product_spread(
          node, storage,
          with_operands || operand_format(graph, node.id, storage).epsilon > storage.format(graph, node.id).epsilon);
    case Op::reduce:
      if (!accumulates) return std::nullopt;
      return own.fn == Fn::mul ? multiplication_spread(node, computed) : sum_spread(node, rounding);
    case Op::scan:
      if (!accumulates) return std::nullopt;
      return scan_spread(node, computed);
    case Op::scatter:
      if (!accumulates) return std::nullopt;
      return scatter_spread(node, storage.format(graph, node.id));
    case Op::softmax: {
      const double row = row_roundings(node.result.shape.back());
      return combine(node.result, node.result,
                     [&](double y, double) { return y == 0 ? 0 : y * rounding * (row - std::log(y)); });
    }
    case Op::fft: return transform_spread(node, rounding);
    case Op::pool_bins: return bins_spread(node, rounding);
    case Op::layer_norm: return layer_norm_spread(node, rounding);
    case Op::map:
      if (own.fn == Fn::add) return residual_spread(node, storage.numerics().accumulation);
      return function_spread(node, rounding, storage.format(graph, node.id).relative_error());
    default: return std::nullopt;
  }
}

double shrinkage_of(const ir::Graph& graph, ir::Id product, std::int64_t terms, const Storage& storage) {
  const Format operands = operand_format(graph, product, storage);
  if (operands.epsilon <= kFloat32.epsilon) return 0;
  // A truncation loses 0.36 epsilon on average. One instruction takes at least 4 terms, and the sum so far is half
  // the result on average. TF32 operands may be truncated too, where they ought to be rounded.
  const double sums = 0.36 * kFloat32.epsilon * static_cast<double>(terms) / 8;
  return operands.dtype == DType::f32 ? sums + 2 * 0.36 * operands.epsilon : sums;
}

}  // namespace isobit::check
