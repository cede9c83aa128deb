#include "ops/quantisation.hpp"

#include "base/errors.hpp"
#include "onnx/operators.hpp"
#include "onnx/operators/quantisation.hpp"
#include "onnx/operators/windows.hpp"
#include "ops/convolution.hpp"
#include "ops/integer_product.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/packing.hpp"

namespace isobit::onnx {
namespace {

ops::Quantisation quantisation_of(const Call& c) {
  if (c.has_input(2) && c.input(2).dtype() == kFloat8 && uniform_number(c.input(2)) != 0)
    reject("the zero point of 8-bit floats is not a constant 0");
  const auto spread = [&](std::size_t position) {
    return spread_over(c.input(position), c.input(), c.integer("axis", 1), c.integer("block_size", 0));
  };
  return {spread(1), c.has_input(2) ? OptionalValue(spread(2)) : std::nullopt};
}

Value quantize(const Call& c) {
  const DType dtype = c.integer("output_dtype", 0) == kFloat8Type
                          ? kFloat8
                          : c.dtype("output_dtype", c.has_input(2) ? c.input(2).dtype() : DType::u8);
  if (!c.flag("saturate", true) && dtype == kFloat8)
    fail("8-bit floats that do not saturate are not supported. Quantise the model with saturate=1.");
  ops::Quantisation quantisation = quantisation_of(c);
  quantisation.scale = cast(quantisation.scale, c.dtype("precision", quantisation.scale.dtype()));
  return quantise(c.input(), quantisation, dtype);
}

Value dequantize(const Call& c) {
  return dequantise(c.input(), quantisation_of(c), c.dtype("output_dtype", c.input(1).dtype()));
}

Values dynamic_quantize(const Call& c) {
  note_shared_scale(c);
  const ops::Quantisation fitted = fit_quantisation(c.input());
  return {quantise(c.input(), fitted, DType::u8), fitted.scale, fitted.zero.value()};
}

/// A parameter of an operand: a number, a vector along `axis`, or a tensor that broadcasts as it is.
Value parameter(Value given, Value operand, std::int64_t axis) {
  return given.rank() > 1 ? given : spread_over(given, operand, axis);
}

Value quantised_conv(const Call& c) {
  const Value y = conv(dequantised(c, 0, 1), dequantised(c, 3, 0), {}, window_of(c), c.integer("group", 1));
  return quantised(c, add_channel_bias(y, dequantised_bias(c, 8)), 6, 1);
}

ops::Packing packing_of(const Call& c) {
  if (c.has("bits")) return {std::int64_t{1} << ops::in_range(c.integer("bits"), 1, 8, "bits")};
  return {c.integer("radix"), c.integer("group_size")};
}

Value dequantize_packed(const Call& c) {
  constexpr std::string_view kPrefix = "gguf:";
  std::string_view layout = c.text("format");
  if (layout.starts_with(kPrefix)) layout.remove_prefix(kPrefix.size());
  return cast(reshape(decode_gguf(c.input(), layout), to_shape(c.integers("shape"))),
              c.dtype("output_dtype", DType::f32));
}

}  // namespace

void note_shared_scale(const Call& c) {
  c.note(
      "the model quantises dynamically, with one scale for a whole tensor. That mixes samples: each one's results "
      "depend on the others in its batch, and on padding. Building the float model with quantize=\"int8\" does not");
}

ops::Centred centred(const Call& c, std::size_t operand, std::size_t zero, std::int64_t axis) {
  return {c.input(operand),
          c.has_input(zero) ? OptionalValue(parameter(c.input(zero), c.input(operand), axis)) : std::nullopt};
}

Value dequantised(const Call& c, std::size_t position, std::int64_t axis) {
  const auto [integers, zero] = centred(c, position, position + 2, axis);
  return dequantise(integers, {parameter(c.input(position + 1), integers, axis), zero}, DType::f32);
}

OptionalValue dequantised_bias(const Call& c, std::size_t position) {
  if (!c.has_input(position)) return std::nullopt;
  const ops::KeepFloat32 exact(c.builder());
  // The product of two ordinary scales is below the range of float16.
  return cast(c.input(position), DType::f32) * (widen(c.input(1)) * widen(c.input(4)));
}

Value quantised(const Call& c, Value x, std::size_t scale, std::int64_t axis, DType otherwise) {
  const OptionalValue zero = c.optional_input(scale + 1);
  return quantise(x,
                  {widen(parameter(c.input(scale), x, axis)), zero ? OptionalValue(parameter(*zero, x, axis)) : zero},
                  zero ? zero->dtype() : otherwise);
}

void add_quantisation(OperatorTable& table) {
  table.add("ConvInteger", [](const Call& c) {
    return integer_conv(centred(c, 0, 2, 1), centred(c, 1, 3, 0), window_of(c), c.integer("group", 1));
  });
  table.add("DequantizeLinear", dequantize);
  table.add("DequantizePacked", dequantize_packed,
            "The formats q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q4_k, q6_k, iq4_nl and mxfp4.");
  table.add("DynamicQuantizeLinear", dynamic_quantize);
  table.add("MatMulInteger", [](const Call& c) { return integer_matmul(centred(c, 0, 2, -2), centred(c, 1, 3, -1)); });
  table.add("Pack", [](const Call& c) {
    return pack(c.input(), c.integer("axis", -1), packing_of(c), c.dtype("output_type", DType::u8));
  });
  table.add("QLinearConv", quantised_conv);
  table.add("QLinearMatMul",
            [](const Call& c) { return quantised(c, matmul(dequantised(c, 0, -2), dequantised(c, 3, -1)), 6, -2); });
  table.add("QuantizeLinear", quantize);
  table.add("Unpack", [](const Call& c) { return unpack(c.input(), c.integer("axis", -1), packing_of(c), c.size(1)); });
  table.add("com.microsoft.DequantizeLinear", dequantize);
  table.add("com.microsoft.QuantizeLinear", quantize);
}

}  // namespace isobit::onnx
