// Operators of several operands, with PyTorch's type promotion.
#include <numbers>

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/elementwise.hpp"
#include "ops/layout.hpp"

namespace isobit::aten {
namespace {

Value operand(const Call& c, Call::Key key) { return c.operand(key, c.dtype()); }

/// On bool, a sum is "or" and a product is "and".
Value combine(Fn fn, Value a, Value b, DType dtype) {
  if (dtype == DType::boolean && (fn == Fn::add || fn == Fn::mul)) fn = fn == Fn::add ? Fn::bit_or : Fn::bit_and;
  return ops::map(fn, {a, b}, dtype);
}

template <Fn fn>
Value binary(const Call& c) {
  return combine(fn, operand(c, 0), operand(c, 1), c.dtype());
}

/// The argument `first`, plus or minus alpha times the other.
template <Fn fn, int first = 0>
Value with_alpha(const Call& c) {
  Value other = operand(c, 1 - first);
  if (c.literal("alpha") != 1) other = combine(Fn::mul, other, operand(c, "alpha"), operand(c, "alpha").dtype());
  return combine(fn, operand(c, first), other, c.dtype());
}

Value floor_quotient(Value a, Value b) {
  const Value rest = a % b;
  const Value quotient = is_float(a.dtype()) ? ops::map(Fn::round, {(a - rest) / b}) : a / b;
  const Value too_large = (less(rest, 0) & less(0, b)) | (less(0, rest) & less(b, 0));
  const Value floored = select(too_large, quotient - 1, quotient);
  return is_float(a.dtype()) ? select(equal(b, 0), a / b, floored) : floored;
}

Value divide(const Call& c, std::string_view rounding) {
  const Value a = operand(c, 0);
  const Value b = operand(c, 1);
  if (rounding.empty() || (rounding == "trunc" && !is_float(c.dtype()))) return ops::map(Fn::div, {a, b}, c.dtype());
  const ops::KeepFloat32 inside(c.builder());
  return cast(rounding == "trunc" ? ops::map(Fn::trunc, {widen(a) / widen(b)}) : floor_quotient(widen(a), widen(b)),
              c.dtype());
}

Value atan2(const Call& c) {
  const ops::KeepFloat32 inside(c.builder());
  const Value y = widen(operand(c, 0));
  const Value x = widen(operand(c, 1));
  const auto has_sign = [](Value v) { return less(v, 0) | less(1 / v, 0); };
  const Value diagonal = select(equal(x, 0), 0, ops::full(c.builder(), x.dtype(), {}, 1));
  const Value acute = ops::map(Fn::atan, {select(equal(abs(y), abs(x)), diagonal, abs(y / x))});
  const Value angle = select(has_sign(x), std::numbers::pi - acute, acute);
  return cast(select(has_sign(y), -angle, angle), c.dtype());
}

Value power(const Call& c) {
  if (is_float(c.dtype()) && c.literal(1) == -0.5)
    return rounded_once(operand(c, 0), [](Value v) { return 1 / sqrt(v); });
  return cast(ops::power(operand(c, 0), operand(c, 1)), c.dtype());
}

Value clamp(const Call& c, Call::Key low, Call::Key high) {
  Value x = c.converted(0, c.dtype());
  if (c.has(low)) x = maximum(x, c.converted(low, c.dtype()));
  return c.has(high) ? minimum(x, c.converted(high, c.dtype())) : x;
}

template <Fn fn, int first = 0>
Value compare(const Call& c) {
  const DType dtype = c.common_type(0, 1);
  return ops::map(fn, {c.converted(first, dtype), c.converted(1 - first, dtype)});
}

template <Fn fn>
Value logical(const Call& c) {
  return ops::map(fn, {c.converted(0, DType::boolean), c.converted(1, DType::boolean)});
}

Value choose(const Call& c, int condition, int if_true, int if_false) {
  return select(c.converted(condition, DType::boolean), c.converted(if_true, c.dtype()),
                c.converted(if_false, c.dtype()));
}

Value arange(const Call& c) {
  const DType wide = is_float(c.dtype()) ? DType::f64 : DType::i64;
  Value x = cast(ops::iota(c.builder(), c.shape().at(0)), wide);
  if (c.has("step") && c.literal("step") != 1) x = x * c.converted("step", wide);
  if (c.has("start") && c.literal("start") != 0) x = x + c.converted("start", wide);
  c.ignore({"end"});
  return cast(x, c.dtype());
}

/// A tensor of the first argument's shape.
Value like(const Call& c, Value content) { return broadcast(content, c.tensor().shape()); }

}  // namespace

void add_arithmetic(OperatorTable& table) {
  table.add("add.Tensor add.Scalar", with_alpha<Fn::add>);
  table.add("sub.Tensor sub.Scalar", with_alpha<Fn::sub>);
  table.add("rsub.Tensor rsub.Scalar", with_alpha<Fn::sub, 1>);
  table.add("mul.Tensor mul.Scalar", binary<Fn::mul>);
  table.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode",
            [](const Call& c) { return divide(c, c.text("rounding_mode")); });
  table.add("floor_divide", [](const Call& c) { return divide(c, "floor"); });
  table.add("fmod.Tensor fmod.Scalar", binary<Fn::rem>);
  table.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
            [](const Call& c) { return cast(floor_mod(widen(operand(c, 0)), widen(operand(c, 1))), c.dtype()); });
  table.add("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", power);
  table.add("atan2", atan2);
  table.add("maximum", binary<Fn::max>);
  table.add("minimum", binary<Fn::min>);
  table.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor",
            [](const Call& c) { return clamp(c, "min", "max"); });
  table.add("hardtanh", [](const Call& c) { return clamp(c, "min_val", "max_val"); });

  table.add("eq.Tensor eq.Scalar", compare<Fn::equal>);
  table.add("ne.Tensor ne.Scalar", [](const Call& c) { return !compare<Fn::equal>(c); });
  table.add("lt.Tensor lt.Scalar", compare<Fn::less>);
  table.add("le.Tensor le.Scalar", compare<Fn::less_equal>);
  table.add("gt.Tensor gt.Scalar", compare<Fn::less, 1>);
  table.add("ge.Tensor ge.Scalar", compare<Fn::less_equal, 1>);
  table.add("bitwise_and.Tensor bitwise_and.Scalar", binary<Fn::bit_and>);
  table.add("bitwise_or.Tensor bitwise_or.Scalar", binary<Fn::bit_or>);
  table.add("bitwise_xor.Tensor bitwise_xor.Scalar", binary<Fn::bit_xor>);
  table.add("logical_and", logical<Fn::bit_and>);
  table.add("logical_or", logical<Fn::bit_or>);
  table.add("logical_xor", logical<Fn::bit_xor>);
  table.add("where.self where.ScalarSelf where.ScalarOther where.Scalar",
            [](const Call& c) { return choose(c, 0, 1, 2); });
  table.add("masked_fill.Scalar masked_fill.Tensor", [](const Call& c) { return choose(c, 1, 2, 0); });

  table.add("_to_copy clone lift_fresh_copy", [](const Call& c) { return c.converted(0, c.dtype()); });
  table.add("copy fill.Scalar fill.Tensor full_like", [](const Call& c) { return like(c, c.converted(1, c.dtype())); });
  table.add("full", [](const Call& c) { return broadcast(c.converted(1, c.dtype()), c.sizes(0)); });
  table.add("scalar_tensor", [](const Call& c) { return c.converted(0, c.dtype()); });
  table.add("empty.memory_format empty_strided empty_permuted",
            [](const Call& c) { return ops::full(c.builder(), c.dtype(), c.sizes(0), 0); });
  table.add("arange arange.start arange.start_step", arange);
}

}  // namespace isobit::aten
