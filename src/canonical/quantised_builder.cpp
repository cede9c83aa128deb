#include "canonical/quantised_builder.hpp"

#include <cmath>

#include "canonical/match.hpp"
#include "ops/integer_product.hpp"
#include "ops/layout.hpp"

namespace isobit::canonical {

using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

std::size_t moved_inputs(const Node& node) {
  if (node.op == Op::pad || node.op == Op::concat) return node.inputs.size();
  const bool chooses = node.op == Op::reduce && (node.fn == Fn::max || node.fn == Fn::min);
  return ir::is_view(node.op) || node.op == Op::gather || chooses ? 1 : 0;
}

Id QuantisedBuilder::combine(Fn fn, Id a, Id b) {
  const std::optional<double> x = ir::uniform_value(b_, a), y = ir::uniform_value(b_, b);
  if (x && y) return number(fn == Fn::mul ? *x * *y : *x + *y);
  if (fn == Fn::mul && (x == 0 || y == 0)) return number(0);
  const double identity = fn == Fn::mul ? 1 : 0;
  if (x == identity || y == identity) return b_.cast(x == identity ? b : a, DType::f32);
  return b_.map(fn, {a, b}, DType::f32);
}

std::optional<QuantisedBuilder::Linear> QuantisedBuilder::linear_of(Id id) {
  if (const auto found = linear_.find(id); found != linear_.end()) return found->second;
  const Node& view = b_[id];
  if (view.op != Op::permute && view.op != Op::broadcast) return std::nullopt;
  std::optional<Linear> linear = linear_of(view.inputs[0]);
  if (!linear) return linear;
  const auto move = [&](Id& constant) {
    if (view.op == Op::permute && b_.rank(constant) > 0)
      constant = permute(with_rank(ops::Value(b_, constant), view.rank()), view.as<ir::attr::Permute>().order).id();
  };
  for (Term& term : linear->terms) {
    term.x = ir::replay_views(b_, id, view.inputs[0], term.x);
    move(term.scale);
  }
  move(linear->shift);
  return linear;
}

QuantisedBuilder::Linear QuantisedBuilder::scaled(Linear linear, Id factor, Id shift) {
  for (Term& term : linear.terms) term.scale = times(term.scale, factor);
  linear.shift = plus(times(linear.shift, factor), shift);
  return linear;
}

std::optional<QuantisedBuilder::Linear> QuantisedBuilder::with_constants(const Node& map) {
  const auto is_constant = [&](Id input) { return is_input_free(input); };
  if (std::ranges::count_if(map.inputs, is_constant) + 1 != std::ssize(map.inputs)) return std::nullopt;
  const auto side = std::ranges::find_if_not(map.inputs, is_constant) - map.inputs.begin();
  const std::optional<Linear> linear = side < 2 ? linear_of(map.inputs[side]) : std::nullopt;
  if (!linear || !linear->has_product || linear->terms.size() > 1) return std::nullopt;
  const Id other = before_broadcast(b_, map.inputs[1 - side]);
  if (map.fn == Fn::add) return scaled(*linear, number(1), other);
  return scaled(*linear, other, map.fn == Fn::fma ? before_broadcast(b_, map.inputs[2]) : number(0));
}

/// The order of the terms follows from what they are, and not from that of the operands.
std::optional<QuantisedBuilder::Linear> QuantisedBuilder::sum_of(const Node& add) {
  std::optional<Linear> first = linear_of(add.inputs[0]), second = linear_of(add.inputs[1]);
  if (!first || !second || first->terms.size() + second->terms.size() > 2) return std::nullopt;
  if (first->has_product && second->has_product) return std::nullopt;
  const Id shift = plus(first->shift, second->shift);
  if (!first->has_product && !second->has_product) {
    const std::optional<double> a = ir::uniform_value(b_, first->terms[0].scale);
    const std::optional<double> b = ir::uniform_value(b_, second->terms[0].scale);
    if (!a || !b || !is_quantised_integer(b_.dtype(first->terms[0].x)) ||
        !is_quantised_integer(b_.dtype(second->terms[0].x)))
      return std::nullopt;
    if (*a == *b) {
      const ops::KeepFloat32 exact(b_);
      return Linear{{{b_.map(Fn::add, {first->terms[0].x, second->terms[0].x}, DType::f32), number(*a)}}, shift};
    }
    if (*a < *b) std::swap(first, second);
  }
  if (second->has_product) std::swap(first, second);
  return Linear{{first->terms[0], second->terms[0]}, shift, first->has_product};
}

Id QuantisedBuilder::compute(const Linear& linear, DType dtype) {
  Id rest = linear.shift;
  if (linear.terms.size() > 1) {
    const ops::KeepFloat32 exact(b_);
    rest = b_.map(Fn::fma, {linear.terms[1].x, linear.terms[1].scale, rest}, DType::f32);
  }
  return b_.map(Fn::fma, {linear.terms[0].x, linear.terms[0].scale, rest}, dtype);
}

Id QuantisedBuilder::add(Node node) {
  Id id = b_.add(std::move(node));
  const Node& map = b_[id];
  if (linear_.empty() || map.op != Op::map || !ir::is_among(map.fn, {Fn::add, Fn::mul, Fn::fma}) ||
      is_quantised(map.dtype))
    return id;
  std::optional<Linear> linear = with_constants(map);
  if (linear) id = compute(*linear, map.dtype);
  if (!linear && map.fn == Fn::add) linear = sum_of(map);
  if (linear) linear_.emplace(id, std::move(*linear));
  return id;
}

std::optional<Id> QuantisedBuilder::clamped_codes(const Node& map, const Steps& steps) {
  if (!map.is(Fn::max) && !map.is(Fn::min)) return std::nullopt;
  const auto limited =
      match_either(b_, b_.add(map), map.fn, [&](Id x) { return ir::uniform_value(b_, x).has_value(); });
  if (!limited) return std::nullopt;
  const auto code_of = [&](double steps_from_zero) { return b_.scalar(steps.dtype, steps_from_zero + steps.zero); };
  const Id limit = code_of(ir::uniform_value(b_, limited->first).value_or(0) / steps.scale);
  const Id codes = codes_of(limited->second, steps);
  const bool saturates_there = limit == code_of(map.fn == Fn::max ? -ops::kInfinity : ops::kInfinity);
  return saturates_there ? codes : b_.map(map.fn, {codes, limit}, steps.dtype);
}

Id QuantisedBuilder::new_codes(Id x, const Steps& steps) {
  Node node = b_[x];
  if (const std::size_t moved = moved_inputs(node); moved > 0) {
    for (Id& input : std::span(node.inputs).first(moved)) input = codes_of(input, steps);
    node.dtype = steps.dtype;
    return b_.add(std::move(node));
  }
  if (const std::optional<Id> clamped = clamped_codes(node, steps)) return *clamped;
  const Linear linear =
      scaled(linear_of(x).value_or(Linear{{{x, number(1)}}, number(0)}), number(1.0 / steps.scale), number(steps.zero));
  // Codes that are dequantised and quantised alike stay as they are.
  const auto is_near = [&](Id constant, double value, double margin) {
    return std::abs(ir::uniform_value(b_, constant).value_or(ops::kInfinity) - value) < margin;
  };
  const Term& first = linear.terms[0];
  const bool is_same = linear.terms.size() == 1 && b_.dtype(first.x) == steps.dtype && is_near(first.scale, 1, 1e-6) &&
                       is_near(linear.shift, 0, steps.dtype == kFloat8 ? 1e-6 : 1e-3);
  return is_same ? first.x : compute(linear, steps.dtype);
}

Id QuantisedBuilder::codes_of(Id x, const Steps& steps) {
  const std::tuple key{x, steps.dtype, steps.scale, steps.zero};
  if (const auto found = codes_.find(key); found != codes_.end()) return found->second;
  return codes_[key] = new_codes(x, steps);
}

Quantised QuantisedBuilder::quantise(Id x, const Steps& steps) {
  const ops::KeepFloat32 exact(b_);
  return {codes_of(x, steps), number(steps.scale), number(steps.zero)};
}

Quantised QuantisedBuilder::quantise_rows(Id x, DType dtype) {
  const ops::KeepFloat32 exact(b_);
  const double reach = reach_of(dtype);
  const Id largest = b_.reduce(Fn::max, b_.map(Fn::abs, {x}, DType::f32), {b_.rank(x) - 1});
  const Id peak = b_.map(Fn::max, {largest, number(0x1p-100)});
  return {b_.map(Fn::mul, {x, b_.map(Fn::div, {number(reach), peak})}, dtype), times(peak, number(1 / reach))};
}

Id QuantisedBuilder::dequantise(const Quantised& x, DType dtype) {
  const ops::KeepFloat32 exact(b_);
  const Id zero = x.zero.value_or(number(0));
  const Id centred = is_number(b_, zero, 0) ? x.codes : b_.map(Fn::sub, {x.codes, zero}, DType::f32);
  const Id id = b_.map(Fn::mul, {centred, x.scale}, dtype);
  if (is_input_free(x.scale) && is_input_free(zero) && !is_input_free(x.codes))
    linear_.emplace(id, Linear{{{x.codes, x.scale}}, times(times(zero, number(-1)), x.scale)});
  return id;
}

Id QuantisedBuilder::product(const Node& product, const Quantised& a, const Quantised& b, std::optional<Id> bias) {
  Linear linear{{}, number(0), true};
  {
    const ops::KeepFloat32 exact(b_);
    const auto codes = [&](const Quantised& x) {
      return ops::Codes{{b_, x.codes}, x.zero ? ops::OptionalValue({b_, *x.zero}) : std::nullopt};
    };
    Id sums = 0;
    ops::Values excess;
    if (b_.dtype(a.codes) == kFloat8) {
      Node node = product;
      node.dtype = DType::f32;
      node.inputs = {a.codes, b.codes};
      sums = b_.add(std::move(node));
    } else {
      const ops::IntegerProduct parts = integer_product(product, codes(a), codes(b), DType::f32);
      sums = parts.sums.id();
      excess = parts.excess;
    }
    const std::array scales{a.scale, by_column(product, ops::Value(b_, b.scale)).id()};
    const bool has_fixed_scales = is_input_free(scales[0]) && is_input_free(scales[1]);
    for (const ops::Value part : excess) {
      if (has_fixed_scales && is_input_free(part.id())) {
        linear.shift = plus(linear.shift, times(part.id(), number(-1)));
      } else {
        sums = b_.map(Fn::sub, {sums, part.id()});
      }
    }
    Id factor = number(1);
    for (const Id scale : scales)
      (is_input_free(scale) ? factor : sums) = times(is_input_free(scale) ? factor : sums, scale);
    linear.terms = {{sums, factor}};
    linear.shift = plus(times(linear.shift, factor), bias.value_or(number(0)));
  }
  const Id id = compute(linear, product.dtype);
  linear_.emplace(id, std::move(linear));
  return id;
}

}  // namespace isobit::canonical
