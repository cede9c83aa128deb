#include "ops/quantisation.hpp"

#include "base/errors.hpp"
#include "ops/convolution.hpp"
#include "ops/integer_product.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

Codes codes_of(const Centred& x) {
  const DType dtype = x.integers.dtype();
  if (size_of(dtype) != 1 || !is_integer(dtype) || (x.zero && x.zero->dtype() != dtype))
    reject("an operand or its zero point is not of one 8-bit type");
  return {cast(x.integers, dtype == DType::i8 ? kQInt8 : kQUInt8),
          x.zero ? OptionalValue(cast(*x.zero, DType::f32)) : std::nullopt};
}

void expect_one_zero_along(const Codes& operand, std::int64_t axis) {
  if (operand.zero && operand.zero->rank() >= -axis && operand.zero->size(axis) != 1)
    reject("a zero point varies along an axis that is summed");
}

Value exact_product(const ir::Node& product, const Codes& a, const Codes& b) {
  auto [sums, excess] = integer_product(product, a, b, DType::i32);
  for (const Value part : excess) sums = sums - part;
  return sums;
}

}  // namespace

Value spread_over(Value parameter, Value x, std::int64_t axis, std::int64_t block) {
  if (product(parameter.shape()) == 1) return reshape(parameter, {});
  if (block > 0) return narrow(repeat_each(parameter, axis, block), axis, 0, x.size(axis));
  return with_trailing_axes(broadcast(reshape(parameter, {-1}), {x.size(axis)}), x.rank() - 1 - x.axis(axis));
}

Value quantise(Value x, const Quantisation& quantisation, DType dtype) {
  const KeepFloat32 exact(x.builder());
  const DType division = is_float(quantisation.scale.dtype()) ? quantisation.scale.dtype() : DType::f64;
  const Value ratio = cast(x, division) / cast(quantisation.scale, division);
  if (dtype == kFloat8) return cast(ratio, dtype);
  const Value steps = widen(map(Fn::round, {ratio}));
  return cast(quantisation.zero ? steps + cast(*quantisation.zero, steps.dtype()) : steps, dtype);
}

Value dequantise(Value x, const Quantisation& quantisation, DType dtype) {
  const KeepFloat32 exact(x.builder());
  const DType wide = compute_type(dtype);
  const DType difference = size_of(x.dtype()) <= 2 ? wide : DType::i64;
  if (quantisation.zero && x.dtype() != kFloat8) x = cast(x, difference) - cast(*quantisation.zero, difference);
  return map(Fn::mul, {cast(x, wide), cast(quantisation.scale, wide)}, dtype);
}

Quantisation fit_quantisation(Value x, int first) {
  const KeepFloat32 exact(x.builder());
  // Side by side, so that each axis takes one kernel for both.
  Value least = x, greatest = x;
  for (int axis = x.rank() - 1; axis >= first; --axis) {
    least = reduce(Fn::min, least, {axis});
    greatest = reduce(Fn::max, greatest, {axis});
  }
  const auto with_zero = [&](Fn fn, Value end) { return map(fn, {first == 0 ? reshape(end, {}) : end, 0}); };
  const Value lowest = with_zero(Fn::min, least);
  const Value range = with_zero(Fn::max, greatest) - lowest;
  const Value scale = select(equal(range, 0), 1, range / 255);
  return {scale, cast(map(Fn::round, {-lowest / scale}), DType::u8)};
}

Value rounded_to_bytes(Value x, int first) {
  const Quantisation fitted = fit_quantisation(x, first);
  return dequantise(quantise(x, fitted, DType::u8), fitted, x.dtype());
}

Value integer_matmul(const Centred& a, const Centred& b) {
  a.integers.expect_rank(1);
  b.integers.expect_rank(1);
  if (b.integers.rank() == 1) return squeeze(integer_matmul(a, {unsqueeze(b.integers, {1}), b.zero}), {-1});
  if (a.integers.rank() == 1) return squeeze(integer_matmul({unsqueeze(a.integers, {0}), a.zero}, b), {-2});
  Builder& builder = a.integers.builder();
  Codes left = codes_of(a), right = codes_of(b);
  expect_one_zero_along(left, -1);
  expect_one_zero_along(right, -2);
  const ir::Node& product = builder[builder.matmul(left.codes.id(), cast(right.codes, kQInt8).id())];
  left.codes = broadcast(left.codes, builder.shape(product.inputs[0]));
  right.codes = broadcast(right.codes, builder.shape(product.inputs[1]));
  return exact_product(product, left, right);
}

Value integer_conv(const Centred& x, const Centred& filter, Window window, std::int64_t groups) {
  Codes image = codes_of(x), weights = codes_of(filter);
  if (image.zero && product(image.zero->shape()) != 1) reject("the input has more than one zero point");
  for (int axis = 1; axis < weights.codes.rank(); ++axis) expect_one_zero_along(weights, -axis);
  const Value result = conv(image.codes, cast(weights.codes, kQInt8), {}, std::move(window), groups);
  const ir::Node& product = result.builder()[ir::base_of(result.builder(), result.id())];
  image.codes = result.sibling(product.inputs[0]);
  weights.codes = move_axis(weights.codes, 1, -1);
  return move_axis(exact_product(product, image, weights), -1, 1);
}

}  // namespace isobit::ops
