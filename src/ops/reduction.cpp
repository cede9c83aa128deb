#include "ops/reduction.hpp"

#include "ops/control.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::ops {
namespace {

/// rounded_once, for formulas that need floats whatever x is.
template <class Formula>
Value in_floats(Value x, const Formula& formula) {
  return cast(rounded_once(is_float(x.dtype()) ? x : cast(x, DType::f64), formula), x.dtype());
}

/// log(sum(exp(x))) where the largest x is 0. Leaving that term's 1 to log1p keeps a result near 0 accurate.
Value log_of_shifted_sum(Value shifted, const Ints& axes) {
  const Value largest = equal(shifted, 0);
  const Value ties = cast(sum(cast(largest, DType::i64), axes) - 1, shifted.dtype());
  return map(Fn::log1p, {sum(select(largest, 0, exp(shifted)), axes) + ties});
}

Value log_add_exp(Value a, Value b) {
  return maximum(a, b) + map(Fn::log1p, {exp(select(equal(a, b), 0, -abs(a - b)))});
}

}  // namespace

Value reduce(Fn fn, Value x, Ints axes, std::optional<DType> dtype) {
  for (std::int64_t& axis : axes) axis = x.axis(axis);
  return x.sibling(x.builder().reduce(fn, x.id(), std::move(axes), dtype));
}

Value sum(Value x, const Ints& axes) { return reduce(Fn::add, x, axes); }

Value mean(Value x, const Ints& axes) {
  Expr count = 1;
  for (const std::int64_t axis : axes) count = count * x.size(axis);
  return map(Fn::div, {reduce(Fn::add, x, axes, compute_type(x.dtype())), count}, x.dtype());
}

Value sum_of_squares(Value x, const Ints& axes) {
  return rounded_once(x, [&](Value v) { return sum(v * v, axes); });
}

Value norm(Value x, const Ints& axes, std::int64_t p) {
  if (positive(p, "the norm's order") == 1) return sum(abs(x), axes);
  return in_floats(x, [&](Value v) {
    if (p == 2) return sqrt(sum(v * v, axes));
    return map(Fn::pow, {sum(map(Fn::pow, {abs(v), p}), axes), 1 / static_cast<double>(p)});
  });
}

Value log_sum(Value x, const Ints& axes) {
  return in_floats(x, [&](Value v) { return log(sum(v, axes)); });
}

Value log_sum_exp(Value x, const Ints& axes) {
  return in_floats(x, [&](Value v) {
    const Value largest = reduce(Fn::max, v, axes);
    const Value shift = select(less(abs(largest), kInfinity), largest, 0);
    return log(sum(exp(v - shift), axes)) + shift;
  });
}

Value logarithm(Value x) {
  const auto operand = [](Value y, int position) { return y.sibling(y.node().inputs[position]); };
  const auto reduces = [&](Value y, Fn fn) {
    return y.node().op == ir::Op::reduce && y.node().fn == fn &&
           y.node().as<ir::attr::Reduce>().axes == x.node().as<ir::attr::Reduce>().axes;
  };
  if (!reduces(x, Fn::add) || !operand(x, 0).node().is(Fn::exp)) return log(x);
  const Value shifted = operand(operand(x, 0), 0);
  if (!shifted.node().is(Fn::sub)) return log(x);
  Value shift = operand(shifted, 1);
  if (shift.node().op == ir::Op::broadcast) shift = operand(shift, 0);
  if (!reduces(shift, Fn::max) || operand(shift, 0).id() != operand(shifted, 0).id()) return log(x);
  return cast(
      rounded_once(shifted, [&](Value v) { return log_of_shifted_sum(v, x.node().as<ir::attr::Reduce>().axes); }),
      x.dtype());
}

Value position_of(Fn fn, Value x, std::int64_t axis, bool last) {
  Value wins = equal(x, reduce(fn, x, {axis}));
  if (is_float(x.dtype())) wins = wins | map(Fn::is_nan, {x});
  return reduce(last ? Fn::max : Fn::min, select(wins, positions(x, axis), last ? Expr(0) : x.size(axis)), {axis});
}

Value cumulative(Fn fn, Value x, std::int64_t axis, bool exclusive, bool reverse) {
  Value rows = move_axis(reverse ? flip(x, axis) : x, axis, -1);
  if (exclusive) rows = pad_axis(rows, -1, 1, -1, fn == Fn::mul ? 1 : 0);
  // Padding at the end comes first in a reversed row. It must not move the groups, nor turn a sum of -0 into +0.
  const Value y = move_axis(x.sibling(x.builder().scan(fn, rows.id(), reverse)), -1, axis);
  if (!reverse) return y;
  return fn == Fn::add && is_float(x.dtype()) ? flip(y, axis) + 0 : flip(y, axis);
}

Value cumulative_log_sum_exp(Value x, std::int64_t axis) {
  // Each iteration doubles how far back every element reaches, so a result does not depend on what follows it.
  const auto double_reach = [axis](Body&, Value iteration, const Values& state) {
    const Value y = state[0];
    const Value reach = map(Fn::shift_left, {1, iteration});
    const Value earlier = take(y, iota(y.builder(), y.size(axis)) - reach, axis);
    return Step{.state = {select(less(positions(y, axis), reach), y, log_add_exp(y, earlier))},
                .proceed = less(reach * 2, y.size(axis))};
  };
  return rounded_once(x, [&](Value v) {
    return loop(full(x.builder(), DType::boolean, {}, 1), std::nullopt, {v}, double_reach).state[0];
  });
}

Value sort_order(Value x, std::int64_t axis, bool descending) {
  return move_axis(x.sibling(x.builder().sort(move_axis(x, axis, -1).id(), descending)), -1, axis);
}

TopK top_k(Value x, const Expr& k, std::int64_t axis, bool largest) {
  x.builder().require_nonnegative(x.size(axis) - k, "k is larger than the axis");
  const Value indices = move_axis(x.sibling(x.builder().sort(move_axis(x, axis, -1).id(), largest, k)), -1, axis);
  return {take_along(x, indices, axis), indices};
}

Value softmax(Value x, std::int64_t axis) {
  return move_axis(x.sibling(x.builder().softmax(move_axis(x, axis, -1).id())), -1, axis);
}

Value log_softmax(Value x, std::int64_t axis) {
  return rounded_once(x, [&](Value v) {
    const Value shifted = v - reduce(Fn::max, v, {axis});
    return shifted - log_of_shifted_sum(shifted, {axis});
  });
}

Value hardmax(Value x, std::int64_t axis) {
  return cast(equal(position_of(Fn::max, x, axis), positions(x, axis)), x.dtype());
}

Value likelihood_loss(Value log_probabilities, Value target, const OptionalValue& weights,
                      std::optional<std::int64_t> ignored_target, LossReduction reduction) {
  return rounded_once(log_probabilities, [&](Value scores) {
    Value weight =
        weights ? gather(widen(*weights), {target}) : full(scores.builder(), scores.dtype(), target.shape(), 1);
    Value loss = -squeeze(take_along(scores, unsqueeze(target, {1}), 1), {1}) * weight;
    if (ignored_target) {
      const Value ignored = equal(cast(target, DType::i64), *ignored_target);
      weight = select(ignored, 0, weight);
      loss = select(ignored, 0, loss);
    }
    if (reduction == LossReduction::none) return loss;
    const Ints all = axis_range(0, loss.rank());
    return reshape(reduction == LossReduction::sum ? sum(loss, all) : sum(loss, all) / sum(weight, all), {});
  });
}

}  // namespace isobit::ops
