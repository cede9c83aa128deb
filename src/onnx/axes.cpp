#include "onnx/axes.hpp"

#include <bit>
#include <span>

#include "base/errors.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"

namespace isobit::onnx {
namespace {

using Formula = std::function<Value(Value, const Ints&)>;

constexpr int kHighestRankWithBranches = 8;

/// The value of an axis in the variant that is being read.
std::int64_t decided(Scope& scope, const Expr& axis, int rank) {
  for (std::int64_t value = -rank; value < rank; ++value) {
    const Expr is_value = 1 - ops::is_positive(axis - value) - ops::is_positive(value - axis);
    if (scope.decide(is_value, "its axes are out of range, or do not fit the rest of the model")) return value;
  }
  reject("an axis is out of range for a tensor with {} axes", rank);
}

Ints axes_in(std::int64_t mask) {
  Ints axes;
  for (int axis = 0; axis < kHighestRankWithBranches; ++axis) {
    if ((mask >> axis & 1) != 0) axes.push_back(axis);
  }
  return axes;
}

/// The sets of `count` axes that the formula takes, as ascending bit masks.
Ints possible_sets(Value x, int rank, std::int64_t count, const Formula& formula) {
  Ints masks;
  for (std::int64_t mask = 0; mask < std::int64_t{1} << rank; ++mask) {
    if (std::popcount(static_cast<std::uint64_t>(mask)) != count) continue;
    try {
      ops::Body trial(x.builder());
      formula(trial.parameter(x), axes_in(mask));
      masks.push_back(mask);
    } catch (const Rejection&) {
      continue;  // A run that names these axes fails.
    }
  }
  if (masks.empty()) reject("no {} axes fit the operand", count);
  return masks;
}

Value chosen_among(std::span<const std::int64_t> masks, Value mask, Value x, const Formula& formula) {
  if (masks.size() == 1) return formula(x, axes_in(masks[0]));
  const auto side = [&](std::span<const std::int64_t> part) {
    return
        [&, part](ops::Body& body) { return Values{chosen_among(part, body.capture(mask), body.capture(x), formula)}; };
  };
  const std::size_t half = masks.size() / 2;
  return ops::branch(less(mask, masks[half]), side(masks.first(half)), side(masks.subspan(half)))[0];
}

}  // namespace

Value along_given_axes(const Call& c, std::size_t position, int rank, const Formula& formula) {
  const Value x = c.input();
  if (const std::optional<Shape> known = known_elements(c.input(position))) {
    Ints axes;
    for (const Expr& axis : *known) axes.push_back(axis.constant() ? *axis.constant() : decided(c.scope(), axis, rank));
    return formula(x, axes);
  }
  if (rank > kHighestRankWithBranches) return formula(x, c.constant_integers(position));
  const Value given = reshape(cast(c.input(position), DType::i64), {-1});
  const Ints masks = possible_sets(x, rank, given.fixed_size(0), formula);
  // An axis that is out of range sets no bit, or one that no set has, and so do two that are equal.
  const Value bits = ops::map(Fn::shift_left, {1, select(less(given, 0), given + rank, given)});
  const Value mask = reshape(sum(bits, {0}), {});
  const Value matches = sum(cast(equal(ops::size_vector(c.builder(), to_shape(masks)), mask), DType::i64), {0});
  c.builder().require_equal(c.sizes(matches, {0, 1}).at(0), 1, "its axes are repeated, or do not fit the operand");
  return chosen_among(masks, mask, x, formula);
}

}  // namespace isobit::onnx
