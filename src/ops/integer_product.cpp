#include "ops/integer_product.hpp"

#include <utility>

#include "ops/layout.hpp"

namespace isobit::ops {
namespace {

using ir::Node;
using ir::Op;

OptionalValue unless_zero(const OptionalValue& zero) {
  return zero && uniform_number(*zero) != 0 ? zero : std::nullopt;
}

Codes signed_weights(const Codes& weights) {
  if (weights.codes.dtype() == kQInt8) return {weights.codes, unless_zero(weights.zero)};
  Builder& b = weights.codes.builder();
  const std::optional<double> zero = weights.zero ? uniform_number(*weights.zero) : 0;
  return {map(Fn::sub, {weights.codes, 128}, kQInt8),
          unless_zero(zero ? full(b, DType::f32, {}, *zero - 128) : *weights.zero - 128)};
}

/// Kernels read the code 0 outside their input, which stands for 0 only without a zero point.
Value with_padding_stored(Node& conv, Value x, Value zero, const Shape& filter) {
  const ir::ConvGeometry geometry = ir::geometry_of(conv);
  Shape before(x.rank(), 0), after(x.rank(), 0);
  for (int axis = 1; axis + 1 < x.rank(); ++axis) {
    const Expr reach =
        (conv.shape[axis] - 1) * geometry.strides[axis - 1] + (filter[axis] - 1) * geometry.dilations[axis - 1] + 1;
    before[axis] = std::exchange(conv.exprs[axis - 1], 0);
    after[axis] = max(reach - before[axis] - x.size(axis), 0);
  }
  return pad(x, before, after, cast(zero, x.dtype()));
}

Value multiply(Node product, Value a, Value b) {
  product.inputs = {a.id(), b.id()};
  return a.sibling(a.builder().add(std::move(product)));
}

Value column_sums(const Node& product, Value weights) {
  if (product.op == Op::conv) weights = transpose(reshape(weights, {weights.size(0), -1}));
  const Value ones = full(weights.builder(), kQUInt8, {1, weights.size(-2)}, 1);
  return weights.sibling(weights.builder().matmul(ones.id(), weights.id()));
}

Value row_sums(Node product, Value a, Shape weights) {
  const Expr columns = product.shape.back();
  const std::int64_t groups = product.op == Op::conv ? ir::geometry_of(product).groups : 1;
  if (product.op == Op::conv) weights[0] = groups;
  if (product.op == Op::matmul) weights = {a.size(-1), 1};
  product.shape.back() = groups;
  const Value sums = multiply(std::move(product), a, full(a.builder(), kQInt8, weights, 1));
  return groups == 1 ? sums : repeat_each(sums, -1, floordiv(columns, groups));
}

}  // namespace

std::optional<double> uniform_number(Value x) {
  const Builder& b = x.builder();
  const Node& node = b[ir::base_of(b, x.id())];
  if (node.is(Fn::cast) && node.dtype == DType::f32 && size_of(b.dtype(node.inputs[0])) <= 2)
    return uniform_number(x.sibling(node.inputs[0]));
  if (node.op != Op::constant || node.data.elements() == 0) return std::nullopt;
  const double first = real_at(node.data, 0);
  for (std::int64_t i = 1, count = node.data.elements(); i < count; ++i) {
    if (real_at(node.data, i) != first) return std::nullopt;
  }
  return first;
}

Value by_column(const Node& product, Value parameter) {
  return product.op == Op::conv && parameter.rank() > 0 ? reshape(parameter, {-1}) : parameter;
}

IntegerProduct integer_product(Node product, Codes a, Codes b, DType dtype) {
  const KeepFloat32 exact(a.codes.builder());
  product.dtype = dtype;
  a.zero = unless_zero(a.zero);
  b = signed_weights(b);
  const Shape weights = b.codes.shape();
  if (a.zero && product.op == Op::conv) a.codes = with_padding_stored(product, a.codes, *a.zero, weights);
  const Value weight_zero = cast(by_column(product, b.zero.value_or(full(b.codes.builder(), dtype, {}, 0))), dtype);

  IntegerProduct result{multiply(product, a.codes, b.codes), {}};
  if (a.zero) {
    Value centred = cast(column_sums(product, b.codes), dtype);
    const Expr terms = product.op == Op::conv ? isobit::product(std::span(weights).subspan(1)) : a.codes.size(-1);
    if (b.zero) centred = centred - weight_zero * terms;
    result.excess.push_back(centred * cast(*a.zero, dtype));
  }
  if (b.zero) result.excess.push_back(row_sums(product, a.codes, weights) * weight_zero);
  return result;
}

}  // namespace isobit::ops
