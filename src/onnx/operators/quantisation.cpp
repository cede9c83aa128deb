#include "ops/quantisation.hpp"

#include "onnx/operators.hpp"
#include "onnx/operators/windows.hpp"
#include "ops/convolution.hpp"
#include "ops/layout.hpp"
#include "ops/packing.hpp"

namespace isobit::onnx {
namespace {

void note_arithmetic(const Call& c) {
  c.note("the model's quantised operators are computed exactly, and do not use INT8 tensor cores");
}

ops::Quantisation quantisation_of(const Call& c) {
  note_arithmetic(c);
  const auto spread = [&](std::size_t position) {
    return spread_over(c.input(position), c.input(), c.integer("axis", 1), c.integer("block_size", 0));
  };
  return {spread(1), c.has_input(2) ? OptionalValue(spread(2)) : std::nullopt};
}

Value quantize(const Call& c) {
  c.ignore({"saturate"});  // It concerns 8-bit floats.
  ops::Quantisation quantisation = quantisation_of(c);
  quantisation.scale = cast(quantisation.scale, c.dtype("precision", quantisation.scale.dtype()));
  return quantise(c.input(), quantisation, c.dtype("output_dtype", c.has_input(2) ? c.input(2).dtype() : DType::u8));
}

Value dequantize(const Call& c) {
  return dequantise(c.input(), quantisation_of(c), c.dtype("output_dtype", c.input(1).dtype()));
}

Values dynamic_quantize(const Call& c) {
  note_arithmetic(c);
  const ops::Quantisation fitted = fit_quantisation(c.input());
  return {quantise(c.input(), fitted, DType::u8), fitted.scale, fitted.zero.value()};
}

/// A parameter of an operand: a number, a vector along `axis`, or a tensor that broadcasts as it is.
Value parameter(Value given, Value operand, std::int64_t axis) {
  return given.rank() > 1 ? given : spread_over(given, operand, axis);
}

ops::Centred centred(const Call& c, std::size_t operand, std::size_t zero, std::int64_t axis) {
  note_arithmetic(c);
  return {c.input(operand),
          c.has_input(zero) ? OptionalValue(parameter(c.input(zero), c.input(operand), axis)) : std::nullopt};
}

/// Scales the sums of a QLinear operator, whose operands' scales run along these axes of them.
Value requantised(const Call& c, Value sums, std::int64_t first_axis, std::int64_t second_axis) {
  const ops::KeepFloat32 exact(c.builder());
  // The product of two ordinary scales is below the range of float16.
  const auto scale = [&](std::size_t position, std::int64_t axis) {
    return widen(parameter(c.input(position), sums, axis));
  };
  const Value factor = scale(1, first_axis) * scale(4, second_axis) / scale(6, first_axis);
  return requantise(sums, factor, parameter(c.input(7), sums, first_axis));
}

Value conv_of(const Call& c, const ops::Centred& x, const ops::Centred& filter) {
  return integer_conv(x, filter, window_of(c), c.integer("group", 1));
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

void add_quantisation(OperatorTable& table) {
  table.add("ConvInteger", [](const Call& c) { return conv_of(c, centred(c, 0, 2, 1), centred(c, 1, 3, 0)); });
  table.add("DequantizeLinear", dequantize);
  table.add("DequantizePacked", dequantize_packed,
            "The formats q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q4_k, q6_k, iq4_nl and mxfp4.");
  table.add("DynamicQuantizeLinear", dynamic_quantize);
  table.add("MatMulInteger", [](const Call& c) { return integer_matmul(centred(c, 0, 2, -2), centred(c, 1, 3, -1)); });
  table.add("Pack", [](const Call& c) {
    return pack(c.input(), c.integer("axis", -1), packing_of(c), c.dtype("output_type", DType::u8));
  });
  table.add("QLinearConv", [](const Call& c) {
    return requantised(c, add_channel_bias(conv_of(c, centred(c, 0, 2, 1), centred(c, 3, 5, 0)), c.optional_input(8)),
                       1, 1);
  });
  table.add("QLinearMatMul", [](const Call& c) {
    return requantised(c, integer_matmul(centred(c, 0, 2, -2), centred(c, 3, 5, -1)), -2, -1);
  });
  table.add("QuantizeLinear", quantize);
  table.add("Unpack", [](const Call& c) { return unpack(c.input(), c.integer("axis", -1), packing_of(c), c.size(1)); });
  table.add("com.microsoft.DequantizeLinear", dequantize);
  table.add("com.microsoft.QuantizeLinear", quantize);
}

}  // namespace isobit::onnx
