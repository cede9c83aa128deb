#include "ops/value.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"

namespace isobit::ops {

int Value::axis(std::int64_t axis) const { return axis_among(axis, rank()); }

std::int64_t Value::fixed_size(std::int64_t axis) const {
  if (const std::optional<std::int64_t> fixed = size(axis).constant()) return *fixed;
  fail("axis {} of the shape {} must have a fixed size. Build with shapes that fix it.", axis,
       to_string(shape(), builder_->symbols()));
}

Shape Value::sizes(int first, int last) const {
  if (first < 0 || first > last || last > rank())
    reject("the shape {} has too few axes", to_string(shape(), builder_->symbols()));
  return {shape().begin() + first, shape().begin() + last};
}

void Value::expect_rank(int least, int most) const {
  if (rank() >= least && rank() <= most) return;
  reject("the shape {} should have {} {} axes", to_string(shape(), builder_->symbols()),
         least == most    ? "exactly"
         : rank() < least ? "at least"
                          : "at most",
         rank() < least ? least : most);
}

Value Operand::as(Builder& builder, DType dtype) const {
  if (const Value* tensor = value()) return *tensor;
  if (const double* real = std::get_if<double>(&held_)) return {builder, builder.scalar(dtype, *real)};
  const Expr& size = std::get<Expr>(held_);
  if (const std::optional<std::int64_t> fixed = size.constant()) return {builder, builder.integer(dtype, *fixed)};
  return cast({builder, builder.sizes({size}, {})}, dtype);
}

Value map(Fn fn, const std::vector<Operand>& operands, std::optional<DType> dtype) {
  const Value* last = nullptr;
  for (const Operand& operand : operands) {
    if (operand.value() != nullptr) last = operand.value();
  }
  if (last == nullptr) fail("internal error: a formula has no tensor.");
  std::vector<ir::Id> ids;
  for (const Operand& operand : operands) {
    const Value value = operand.as(last->builder(), last->dtype());
    invariant(&value.builder() == &last->builder(), "a formula mixes two graphs");
    ids.push_back(value.id());
  }
  return last->sibling(last->builder().map(fn, std::move(ids), dtype));
}

Value operator+(const Operand& a, const Operand& b) { return map(Fn::add, {a, b}); }
Value operator-(const Operand& a, const Operand& b) { return map(Fn::sub, {a, b}); }
Value operator*(const Operand& a, const Operand& b) { return map(Fn::mul, {a, b}); }
Value operator/(const Operand& a, const Operand& b) { return map(Fn::div, {a, b}); }
Value operator%(const Operand& a, const Operand& b) { return map(Fn::rem, {a, b}); }
Value operator&(const Operand& a, const Operand& b) { return map(Fn::bit_and, {a, b}); }
Value operator|(const Operand& a, const Operand& b) { return map(Fn::bit_or, {a, b}); }
Value operator-(Value x) { return map(Fn::neg, {x}); }
Value operator!(Value x) { return equal(x, 0); }
Value minimum(const Operand& a, const Operand& b) { return map(Fn::min, {a, b}); }
Value maximum(const Operand& a, const Operand& b) { return map(Fn::max, {a, b}); }
Value clamp(Value x, const Operand& low, const Operand& high) { return minimum(maximum(x, low), high); }
Value equal(const Operand& a, const Operand& b) { return map(Fn::equal, {a, b}); }
Value less(const Operand& a, const Operand& b) { return map(Fn::less, {a, b}); }
Value less_equal(const Operand& a, const Operand& b) { return map(Fn::less_equal, {a, b}); }
Value select(Value condition, const Operand& if_true, const Operand& if_false) {
  return map(Fn::select, {condition, if_true, if_false});
}
Value abs(Value x) { return map(Fn::abs, {x}); }
Value sqrt(Value x) { return map(Fn::sqrt, {x}); }
Value exp(Value x) { return map(Fn::exp, {x}); }
Value log(Value x) { return map(Fn::log, {x}); }
Value floor(Value x) { return map(Fn::floor, {x}); }

Value cast(Value x, DType dtype) { return x.sibling(x.builder().cast(x.id(), dtype)); }
Value widen(Value x) { return is_half(x.dtype()) ? cast(x, DType::f32) : x; }

Value full(Builder& builder, DType dtype, const Shape& shape, const Operand& number) {
  return {builder, builder.broadcast(number.as(builder, dtype).id(), shape)};
}

Value size_vector(Builder& builder, const Shape& sizes) { return {builder, builder.sizes(sizes, {std::ssize(sizes)})}; }

Value iota(Builder& builder, const Expr& count, int trailing_axes) {
  return {builder, builder.reshape(builder.iota(count), joined({count}, Shape(trailing_axes, 1)))};
}

Value positions(Value x, std::int64_t axis) { return iota(x.builder(), x.size(axis), x.rank() - 1 - x.axis(axis)); }

int axis_among(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) reject("axis {} is out of range for a tensor with {} axes", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Ints axis_range(int first, int last) {
  Ints axes;
  for (int axis = first; axis < last; ++axis) axes.push_back(axis);
  return axes;
}

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

std::int64_t in_range(std::int64_t value, std::int64_t low, std::int64_t high, std::string_view what) {
  if (value < low || value > high) reject("{} is {}, outside [{}, {}]", what, value, low, high);
  return value;
}

std::int64_t positive(std::int64_t value, std::string_view what) {
  return in_range(value, 1, std::int64_t{1} << 31, what);
}

}  // namespace isobit::ops
