#include "ops/quantisation.hpp"

#include "base/errors.hpp"
#include "ops/convolution.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

/// So many products of numbers up to 255 add up to less than 2^24, so float32 sums them exactly in any order.
constexpr std::int64_t kExactTerms = 256;

Value centred_floats(const Centred& x) {
  if (size_of(x.integers.dtype()) != 1 || (x.zero && x.zero->dtype() != x.integers.dtype()))
    reject("an operand or its zero point is not of one 8-bit type");
  const Value floats = cast(x.integers, DType::f32);
  return x.zero ? floats - cast(*x.zero, DType::f32) : floats;
}

Value exact_matmul(Value a, Value b) {
  if (b.rank() == 1) return squeeze(exact_matmul(a, unsqueeze(b, {1})), {-1});
  if (a.rank() == 1) return squeeze(exact_matmul(unsqueeze(a, {0}), b), {-2});
  if ((kExactTerms - a.size(-1)).is_nonnegative()) return cast(matmul(a, b), DType::i32);
  a.builder().require_equal(a.size(-1), b.size(-2), "the summed sizes of a matrix product differ");
  const Expr pieces = ceildiv(a.size(-1), kExactTerms);
  const Expr terms = a.size(-1).constant() ? ceildiv(a.size(-1), pieces) : kExactTerms;
  const auto in_pieces = [&](Value x, int axis) {
    return move_axis(
        reshape_axes(pad_axis(x, axis, 0, pieces * terms - x.size(axis), 0), axis, axis + 1, {pieces, terms}), axis,
        -3);
  };
  return squeeze(sum(cast(matmul(in_pieces(a, a.axis(-1)), in_pieces(b, b.axis(-2))), DType::i32), {-3}), {-3});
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
  const Value steps = widen(map(Fn::round, {cast(x, division) / cast(quantisation.scale, division)}));
  return cast(quantisation.zero ? steps + cast(*quantisation.zero, steps.dtype()) : steps, dtype);
}

Value dequantise(Value x, const Quantisation& quantisation, DType dtype) {
  const KeepFloat32 exact(x.builder());
  const DType wide = compute_type(dtype);
  const DType difference = size_of(x.dtype()) <= 2 ? wide : DType::i64;
  if (quantisation.zero) x = cast(x, difference) - cast(*quantisation.zero, difference);
  return map(Fn::mul, {cast(x, wide), cast(quantisation.scale, wide)}, dtype);
}

Quantisation fit_quantisation(Value x) {
  const KeepFloat32 exact(x.builder());
  const Ints all = axis_range(0, x.rank());
  const Value lowest = minimum(reshape(reduce(Fn::min, x, all), {}), 0);
  const Value range = maximum(reshape(reduce(Fn::max, x, all), {}), 0) - lowest;
  const Value scale = select(equal(range, 0), 1, range / 255);
  return {scale, cast(map(Fn::round, {-lowest / scale}), DType::u8)};
}

Value requantise(Value sums, Value factor, Value zero) {
  return cast(map(Fn::round, {cast(sums, DType::f64) * cast(factor, DType::f64)}) + cast(zero, DType::f64),
              zero.dtype());
}

Value integer_matmul(const Centred& a, const Centred& b) {
  const KeepFloat32 exact(a.integers.builder());
  return exact_matmul(centred_floats(a), centred_floats(b));
}

Value integer_conv(const Centred& x, const Centred& filter, Window window, std::int64_t groups) {
  const KeepFloat32 exact(x.integers.builder());
  const Value image = centred_floats(x);
  const Value weights = centred_floats(filter);
  window.size = taps_of(weights);
  const Expr depth = product(weights.sizes(1, weights.rank()));
  if ((kExactTerms - depth).is_nonnegative()) return cast(conv(image, weights, {}, window, groups), DType::i32);

  image.expect_rank(weights.rank(), weights.rank());
  const std::vector<Sweep> sweeps = sweeps_over(image.sizes(2, image.rank()), window);
  Ints order = tap_axes(sweeps.size());
  for (const std::int64_t tap : tap_axes(sweeps.size())) order.push_back(tap - 1);
  order.insert(order.begin(), {0, 1});
  const Shape space = counts_of(sweeps);
  const Value columns = reshape(permute(unfold(image, sweeps, 0), order),
                                {image.size(0), positive(groups, "the number of groups"), depth, product(space)});
  return reshape(exact_matmul(reshape(weights, {groups, -1, depth}), columns),
                 joined({image.size(0), weights.size(0)}, space));
}

}  // namespace isobit::ops
