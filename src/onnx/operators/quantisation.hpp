// What the operators on quantised tensors share. Each dequantises its inputs, computes in float32 and quantises the
// result, as the same layer does in a model with QuantizeLinear and DequantizeLinear nodes.
#pragma once

#include "onnx/call.hpp"
#include "ops/quantisation.hpp"

namespace isobit::onnx {

/// Tells the user that a scale is found over a whole batch.
void note_shared_scale(const Call& c);

/// In all of these, a scale or a zero point is a number, a vector along `axis`, or a tensor that broadcasts as it is.
ops::Centred centred(const Call& c, std::size_t operand, std::size_t zero, std::int64_t axis);
/// An input that its scale and its zero point follow.
Value dequantised(const Call& c, std::size_t position, std::int64_t axis = 0);
/// An int32 input in steps of the product of inputs 1 and 4.
OptionalValue dequantised_bias(const Call& c, std::size_t position);
/// The zero point follows the scale. Without one, the type is `otherwise`.
Value quantised(const Call& c, Value x, std::size_t scale, std::int64_t axis = 0, DType otherwise = DType::u8);

}  // namespace isobit::onnx
