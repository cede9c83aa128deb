// A tensor of a graph under construction, and the arithmetic in which operators are written as formulas.
//
// Throughout src/ops, an axis may count from the end, operands broadcast as in NumPy, and operands that do not fit
// make a function throw Error.
#pragma once

#include <concepts>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "ir/builder.hpp"

namespace isobit::ops {

using ir::Builder;
using ir::Fn;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A node and its builder, which must outlive it.
class Value {
 public:
  Value(Builder& builder, ir::Id id) : builder_(&builder), id_(id) {}

  [[nodiscard]] Builder& builder() const { return *builder_; }
  [[nodiscard]] ir::Id id() const { return id_; }
  [[nodiscard]] const ir::Node& node() const { return (*builder_)[id_]; }
  /// Another node of the same builder.
  [[nodiscard]] Value sibling(ir::Id id) const { return {*builder_, id}; }

  [[nodiscard]] DType dtype() const { return node().dtype; }
  [[nodiscard]] const Shape& shape() const { return node().shape; }
  [[nodiscard]] int rank() const { return node().rank(); }
  /// The axis, counted from the front.
  [[nodiscard]] int axis(std::int64_t axis) const;
  [[nodiscard]] const Expr& size(std::int64_t axis) const { return shape()[this->axis(axis)]; }
  /// A size that must not be symbolic.
  [[nodiscard]] std::int64_t fixed_size(std::int64_t axis) const;
  /// The sizes of the axes in [first, last).
  [[nodiscard]] Shape sizes(int first, int last) const;
  void expect_rank(int least, int most = ir::kHighestRank) const;

 private:
  Builder* builder_;
  ir::Id id_;
};

using Values = std::vector<Value>;
using OptionalValue = std::optional<Value>;

/// A tensor, or a number that takes the type of the tensor beside it.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): formulas mix tensors, numbers and sizes
  Operand(Value value) : held_(value) {}
  Operand(double real) : held_(real) {}
  Operand(Expr size) : held_(std::move(size)) {}
  Operand(std::integral auto integer) : held_(Expr(integer)) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] const Value* value() const { return std::get_if<Value>(&held_); }
  /// The tensor itself, or the number as a scalar of `dtype`.
  [[nodiscard]] Value as(Builder& builder, DType dtype) const;

 private:
  std::variant<Value, double, Expr> held_;
};

/// Builder::map. At least one operand is a tensor; numbers take the type of the last.
Value map(Fn fn, const std::vector<Operand>& operands, std::optional<DType> dtype = std::nullopt);

Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
Value operator/(const Operand& a, const Operand& b);
Value operator%(const Operand& a, const Operand& b);
Value operator&(const Operand& a, const Operand& b);
Value operator|(const Operand& a, const Operand& b);
Value operator-(Value x);
/// Of a bool tensor.
Value operator!(Value x);
Value minimum(const Operand& a, const Operand& b);
Value maximum(const Operand& a, const Operand& b);
Value clamp(Value x, const Operand& low, const Operand& high);
Value equal(const Operand& a, const Operand& b);
Value less(const Operand& a, const Operand& b);
Value less_equal(const Operand& a, const Operand& b);
/// At least one of the two choices is a tensor.
Value select(Value condition, const Operand& if_true, const Operand& if_false);
Value abs(Value x);
Value sqrt(Value x);
Value exp(Value x);
Value log(Value x);
Value floor(Value x);

Value cast(Value x, DType dtype);
/// x in float32 if it is a 16-bit float, and otherwise x.
Value widen(Value x);

/// A number, broadcast to a shape.
Value full(Builder& builder, DType dtype, const Shape& shape, const Operand& number);
/// The int64 vector of these sizes.
Value size_vector(Builder& builder, const Shape& sizes);
/// The int64 numbers 0, 1, …, count - 1, followed by `trailing_axes` axes of size 1.
Value iota(Builder& builder, const Expr& count, int trailing_axes = 0);
/// Each element's position along one axis of x, in a shape that broadcasts to x's.
Value positions(Value x, std::int64_t axis);

/// While it lives, the precision setting leaves new nodes in float32: for the inside of a formula.
class KeepFloat32 {
 public:
  explicit KeepFloat32(Builder& builder) : builder_(builder), before_(builder.keeps_fp32()) { builder.keep_fp32(true); }
  KeepFloat32(const KeepFloat32&) = delete;
  KeepFloat32& operator=(const KeepFloat32&) = delete;
  ~KeepFloat32() { builder_.keep_fp32(before_); }

 private:
  Builder& builder_;
  bool before_;
};

/// formula(x), worked in at least float32 and rounded once to the type of x.
template <class Formula>
Value rounded_once(Value x, const Formula& formula) {
  const KeepFloat32 inside(x.builder());
  return cast(formula(widen(x)), x.dtype());
}

/// An axis among `rank`, counted from the front.
int axis_among(std::int64_t axis, int rank);
/// first, first + 1, …, last - 1.
Ints axis_range(int first, int last);
Shape joined(Shape front, const Shape& back);
/// Throws unless `value` lies in [low, high]. `what` names it.
std::int64_t in_range(std::int64_t value, std::int64_t low, std::int64_t high, std::string_view what);
/// A count, stride or the like, in [1, 2^31].
std::int64_t positive(std::int64_t value, std::string_view what);

}  // namespace isobit::ops
