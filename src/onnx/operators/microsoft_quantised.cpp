// The operators that ONNX Runtime's quantisers write.
#include "base/errors.hpp"
#include "onnx/operators.hpp"
#include "onnx/operators/quantisation.hpp"
#include "onnx/operators/windows.hpp"
#include "ops/elementwise.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/pooling.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

Value like_input(const Call& c, Value y, std::size_t scale, std::size_t input = 0) {
  return quantised(c, y, scale, 0, c.input(input).dtype());
}

template <Fn kFn>
Value binary(const Call& c) {
  return like_input(c, ops::map(kFn, {dequantised(c, 0), dequantised(c, 3)}), 6);
}

Value gemm(const Call& c) {
  const auto matrix = [&](std::size_t position, std::string_view attribute) {
    const Value x = dequantised(c, position, c.flag(attribute) ? 0 : 1);
    return c.flag(attribute) ? transpose(x) : x;
  };
  const double alpha = c.real("alpha", 1);
  const Value y = ops::gemm(matrix(0, "transA"), matrix(3, "transB"), dequantised_bias(c, 6), alpha, alpha);
  return c.has_input(7) ? like_input(c, y, 7) : y;
}

template <class Pool>
Value pooled(const Call& c, const Pool& pool) {
  const int channels = c.flag("channels_last") ? -1 : 1;
  return like_input(c, move_axis(pool(move_axis(dequantised(c, 0), channels, 1)), 1, channels), 3);
}

Value average_pool(const Call& c) {
  return pooled(c, [&](Value x) { return average_pool(x, window_of(c), c.flag("count_include_pad")); });
}

Value global_average_pool(const Call& c) {
  return pooled(c, [](Value x) { return mean(x, ops::axis_range(2, x.rank())); });
}

Value concat(const Call& c) {
  Values parts;
  for (std::size_t position = 2; c.has_input(position); position += 3) parts.push_back(dequantised(c, position));
  if (parts.empty()) reject("there is nothing to concatenate");
  return like_input(c, ops::concat(parts, c.integer("axis")), 0, 2);
}

Value softmax(const Call& c) {
  const Value x = dequantised(c, 0);
  const int axis = x.axis(c.integer("axis", -1));
  if (c.integer("opset") >= 13) return like_input(c, ops::softmax(x, axis), 3);
  const Value rows = reshape_axes(x, axis, x.rank(), {product(x.sizes(axis, x.rank()))});
  return like_input(c, reshape(ops::softmax(rows, -1), x.shape()), 3);
}

/// The inputs `weights`, `scale` and `zero` times `x`.
Value times_quantised(const Call& c, Value x, std::size_t scale, std::size_t zero, std::size_t bias) {
  const auto [weights, weight_zero] = centred(c, 1, zero, -1);
  const Value y = matmul(x, dequantise(weights, {c.input(scale), weight_zero}, x.dtype()));
  return c.has_input(bias) ? y + c.input(bias) : y;
}

Value dynamic_matmul(const Call& c) {
  note_shared_scale(c);
  return times_quantised(c, rounded_to_bytes(c.input()), 2, 3, 4);
}

Value matmul_to_float(const Call& c) {
  const auto [integers, zero] = centred(c, 0, 4, -1);
  return times_quantised(c, dequantise(integers, {c.input(2), zero}, c.input(2).dtype()), 3, 5, 6);
}

/// The first `count` codes of each row of bytes, lowest bits first.
Value unpacked(Value bytes, std::int64_t rows, std::int64_t bits, std::int64_t count) {
  if (bytes.dtype() != DType::u8) reject("packed codes are not uint8");
  Values codes;
  for (std::int64_t shift = 0; shift < 8; shift += bits)
    codes.push_back(ops::map(Fn::shift_right, {reshape(bytes, {rows, -1}), shift}) & ((1 << bits) - 1));
  // Stored before anything transposes them, which would take each code apart by itself.
  const Value stored = bytes.sibling(bytes.builder().copy(stack(codes, 2).id()));
  return narrow(reshape(stored, {rows, -1}), 1, 0, count);
}

Value block_matmul(const Call& c) {
  c.ignore({"accuracy_level"});  // It only allows less accuracy.
  const std::int64_t terms = ops::positive(c.integer("K"), "K"), columns = ops::positive(c.integer("N"), "N");
  const std::int64_t bits = c.integer("bits", 4), length = ops::positive(c.integer("block_size"), "block_size");
  if (bits != 2 && bits != 4 && bits != 8) fail("bits is {}. Quantise the model to 2, 4 or 8 bits.", bits);
  if (c.has_input(4)) fail("g_idx is not supported. Quantise the model without reordering its activations.");
  const Value codes = unpacked(c.input(1), columns, bits, terms);
  const std::int64_t blocks = ceil_div(terms, length);
  const auto spread = [&](Value by_block) {
    return spread_over(reshape(by_block, {columns, blocks}), codes, 1, length);
  };
  Value zero = ops::full(c.builder(), DType::u8, {}, 1 << (bits - 1));
  if (c.has_input(3))
    zero = spread(is_float(c.input(3).dtype()) ? c.input(3) : unpacked(c.input(3), columns, bits, blocks));
  const Value y = matmul(c.input(), transpose(dequantise(codes, {spread(c.input(2)), zero}, c.input().dtype())));
  return c.has_input(5) ? y + c.input(5) : y;
}

}  // namespace

void add_microsoft_quantised(OperatorTable& table) {
  table.add("com.microsoft.DynamicQuantizeMatMul", dynamic_matmul);
  table.add("com.microsoft.MatMulIntegerToFloat", matmul_to_float);
  table.add("com.microsoft.MatMulNBits", block_matmul, "2, 4 or 8 bits, without `g_idx`.");
  table.add("com.microsoft.QGemm", gemm);
  table.add("com.microsoft.QLinearAdd", binary<Fn::add>);
  table.add("com.microsoft.QLinearAveragePool", average_pool);
  table.add("com.microsoft.QLinearConcat", concat);
  table.add("com.microsoft.QLinearGlobalAveragePool", global_average_pool);
  table.add("com.microsoft.QLinearLeakyRelu",
            [](const Call& c) { return like_input(c, leaky_relu(dequantised(c, 0), c.real("alpha", 0.01F)), 3); });
  table.add("com.microsoft.QLinearMul", binary<Fn::mul>);
  table.add("com.microsoft.QLinearSigmoid",
            [](const Call& c) { return like_input(c, ops::map(Fn::sigmoid, {dequantised(c, 0)}), 3); });
  table.add("com.microsoft.QLinearSoftmax", softmax);
  table.add("com.microsoft.QLinearWhere", [](const Call& c) {
    return like_input(c, select(c.input(0), dequantised(c, 1), dequantised(c, 4)), 7, 1);
  });
}

}  // namespace isobit::onnx
