// Softmax, attention and the normalisations, as their textbook formulas.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "reference/primitives.hpp"

namespace isobit::reference {
namespace {

using ir::Fn;

Array unary(Fn fn, const Array& x) { return map(fn, {x}, x.dtype); }
Array binary(Fn fn, const Array& a, const Array& b) { return map(fn, {a, b}, a.dtype); }
Array binary(Fn fn, const Array& a, double b) {
  return binary(fn, a, Array::filled(a.dtype, Ints(a.shape.size(), 1), cell_of(b)));
}

Array mean(const Array& x, const Ints& axes) {
  double count = 1;
  for (const std::int64_t axis : axes) count *= static_cast<double>(x.shape[axis]);
  return binary(Fn::div, reduce(Fn::add, x, axes, x.dtype), count);
}

Array standardised(const Array& centred, const Array& variance, double epsilon) {
  return binary(Fn::div, centred, unary(Fn::sqrt, binary(Fn::add, variance, epsilon)));
}

}  // namespace

Array softmax(const Array& x) {
  const Ints last{std::ssize(x.shape) - 1};
  const Array weights = unary(Fn::exp, binary(Fn::sub, x, reduce(Fn::max, x, last, x.dtype)));
  return binary(Fn::div, weights, reduce(Fn::add, weights, last, x.dtype));
}

Array attention(const Arrays& operands, const ir::attr::Attention& attributes) {
  Ints transposed(operands[1].shape.size());
  std::iota(transposed.begin(), transposed.end(), 0);
  std::reverse(transposed.end() - 2, transposed.end());
  Array scores = binary(Fn::mul, matmul(operands[0], permuted(operands[1], transposed)), attributes.scale);
  for (const Array& operand : std::span(operands).subspan(3)) {
    if (operand.dtype == DType::f64) scores = binary(Fn::mul, scores, operand);
  }
  if (attributes.cap != 0)
    scores = binary(Fn::mul, unary(Fn::tanh, binary(Fn::div, scores, attributes.cap)), attributes.cap);
  for (std::size_t i = 3; i < operands.size(); ++i) {
    if (compute_type(operands[i].dtype) == DType::f32) scores = binary(Fn::add, scores, operands[i]);
  }
  const Array weights = softmax(scores);
  const Array largest = reduce(Fn::max, scores, {std::ssize(scores.shape) - 1}, scores.dtype);
  for (std::int64_t i = 0; i < weights.elements(); ++i) {
    const bool is_empty = real_of(largest.cells[i / scores.shape.back()]) == -std::numeric_limits<double>::infinity();
    if ((attributes.nan_guard && std::isnan(real_of(weights.cells[i]))) || (attributes.empty_guard && is_empty))
      weights.cells[i] = cell_of(0);
  }
  return matmul(weights, operands[2]);
}

Array paged_attention(const Arrays& operands, const ir::attr::Attention& attributes, std::int64_t window) {
  const Array &q = operands[0], table = dense(operands[3]), starts = dense(operands[4]), pasts = dense(operands[5]);
  const std::int64_t page = operands[1].shape[1], shared = operands[1].shape[2], size = q.shape[2];
  Array result = Array::allocate(q.dtype, q.shape);
  for (std::int64_t token = 0, sequence = 0; token < q.shape[0]; ++token) {
    while (sequence + 1 < table.shape[0] && starts.cells[sequence + 1] <= token) ++sequence;
    const std::int64_t position = std::max<Cell>(pasts.cells[sequence], 0) + token - starts.cells[sequence];
    const std::int64_t end = std::clamp<Cell>(position + 1, 1, table.shape[1] * page);
    const std::int64_t count = window == 0 ? end : std::min(window, end);
    const Arrays places{Array::allocate(DType::i64, {count}), Array::allocate(DType::i64, {count})};
    for (std::int64_t i = 0, key = end - count; key < end; ++i, ++key) {
      places[0].cells[i] = std::max<Cell>(table.cells[sequence * table.shape[1] + key / page], 0);
      places[1].cells[i] = key % page;
    }
    const auto visible = [&](const Array& cache) {
      return permuted(gather(cache, places, {count, shared, size}), {1, 0, 2});
    };
    const Array queries = reshaped(sliced(q, 0, token, 1), {shared, q.shape[1] / shared, size});
    assign(
        sliced(result, 0, token, 1),
        reshaped(attention({queries, visible(operands[1]), visible(operands[2])}, attributes), {1, q.shape[1], size}));
  }
  return result;
}

Array layer_norm(const Arrays& operands, const Ints& axes, double epsilon) {
  const Array centred = binary(Fn::sub, operands[0], mean(operands[0], axes));
  Array y = standardised(centred, mean(binary(Fn::mul, centred, centred), axes), epsilon);
  if (operands.size() > 1) y = binary(Fn::mul, y, operands[1]);
  return operands.size() > 2 ? binary(Fn::add, y, operands[2]) : y;
}

Array batch_norm(const Arrays& operands, double epsilon) {
  Ints shape(operands[0].shape.size(), 1);
  shape[1] = operands[0].shape[1];
  const auto vector = [&](std::size_t position) { return reshaped(operands[position], shape); };
  const Array y = standardised(binary(Fn::sub, operands[0], vector(3)), vector(4), epsilon);
  return binary(Fn::add, binary(Fn::mul, y, vector(1)), vector(2));
}

}  // namespace isobit::reference
