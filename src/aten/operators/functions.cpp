// Functions of one tensor, activations among them.
#include <numbers>

#include "aten/operators.hpp"
#include "ops/elementwise.hpp"

namespace isobit::aten {
namespace {

/// Integers become floats where the function needs that.
Value argument(const Call& c) { return c.converted(0, c.dtype()); }

template <Fn fn>
Value primitive(const Call& c) {
  return ops::map(fn, {argument(c)});
}

template <Value (*function)(Value)>
Value composite(const Call& c) {
  return function(argument(c));
}

template <Fn fn>
Value to_whole(const Call& c) {
  return is_float(c.dtype()) ? primitive<fn>(c) : c.tensor();
}

Value logarithm(const Call& c, double factor) {
  return rounded_once(argument(c), [&](Value v) { return log(v) * factor; });
}

Value elu(const Call& c) {
  if (c.real("input_scale") == 1) return ops::elu(argument(c), c.real("alpha"), c.real("scale"));
  return rounded_once(argument(c), [&](Value v) {
    return select(less(0, v), v, ops::map(Fn::expm1, {v * c.real("input_scale")}) * c.real("alpha")) * c.real("scale");
  });
}

Value softplus(const Call& c) {
  const double beta = c.real("beta");
  return rounded_once(argument(c), [&](Value v) {
    const Value scaled = beta == 1 ? v : v * beta;
    const Value smooth = ops::softplus(scaled);
    return select(less(c.real("threshold"), scaled), v, beta == 1 ? smooth : smooth / beta);
  });
}

Value sign(const Call& c) {
  const Value x = c.tensor();
  return select(less(0, x), 1, select(less(x, 0), -1, ops::full(c.builder(), x.dtype(), {}, 0)));
}

Value never(const Call& c) { return ops::full(c.builder(), DType::boolean, c.tensor().shape(), 0); }

}  // namespace

void add_functions(OperatorTable& table) {
  table.add("abs", primitive<Fn::abs>);
  table.add("neg", primitive<Fn::neg>);
  table.add("sign", sign);
  table.add("ceil", to_whole<Fn::ceil>);
  table.add("floor", to_whole<Fn::floor>);
  table.add("round", to_whole<Fn::round>);
  table.add("trunc", to_whole<Fn::trunc>);
  table.add("reciprocal", [](const Call& c) { return 1 / argument(c); });
  table.add("sqrt", primitive<Fn::sqrt>);
  table.add("rsqrt", [](const Call& c) { return rounded_once(argument(c), [](Value v) { return 1 / sqrt(v); }); });
  table.add("exp", primitive<Fn::exp>);
  table.add("exp2", [](const Call& c) { return ops::map(Fn::pow, {2, argument(c)}); });
  table.add("expm1", primitive<Fn::expm1>);
  table.add("log", primitive<Fn::log>);
  table.add("log1p", primitive<Fn::log1p>);
  table.add("log2", [](const Call& c) { return logarithm(c, std::numbers::log2e); });
  table.add("log10", [](const Call& c) { return logarithm(c, std::numbers::log10e); });
  table.add("erf", primitive<Fn::erf>);

  table.add("sin", primitive<Fn::sin>);
  table.add("cos", primitive<Fn::cos>);
  table.add("tan", composite<ops::tan>);
  table.add("asin", composite<ops::asin>);
  table.add("acos", composite<ops::acos>);
  table.add("atan", primitive<Fn::atan>);
  table.add("sinh", composite<ops::sinh>);
  table.add("cosh", composite<ops::cosh>);
  table.add("tanh", primitive<Fn::tanh>);
  table.add("asinh", composite<ops::asinh>);
  table.add("acosh", composite<ops::acosh>);
  table.add("atanh", composite<ops::atanh>);

  table.add("isnan",
            [](const Call& c) { return is_float(c.tensor().dtype()) ? ops::map(Fn::is_nan, {c.tensor()}) : never(c); });
  table.add("isinf", [](const Call& c) {
    return is_float(c.tensor().dtype()) ? is_infinite(c.tensor(), true, true) : never(c);
  });
  table.add("logical_not", [](const Call& c) { return !argument(c); });
  table.add("bitwise_not",
            [](const Call& c) { return c.dtype() == DType::boolean ? !c.tensor() : bit_not(c.tensor()); });

  table.add("relu", composite<ops::relu>);
  table.add("leaky_relu", [](const Call& c) {
    if (const std::optional<double> slope = c.literal("negative_slope")) return ops::leaky_relu(argument(c), *slope);
    return ops::leaky_relu(argument(c), c.operand("negative_slope", c.dtype()));
  });
  table.add("_prelu_kernel", [](const Call& c) { return ops::leaky_relu(argument(c), c.tensor(1)); });
  table.add("elu", elu);
  table.add("gelu", [](const Call& c) {
    return c.text("approximate") == "tanh" ? primitive<Fn::gelu_tanh>(c) : primitive<Fn::gelu>(c);
  });
  table.add("sigmoid", primitive<Fn::sigmoid>);
  table.add("silu", primitive<Fn::silu>);
  table.add("hardsigmoid", [](const Call& c) { return hard_sigmoid(argument(c), 1.0 / 6, 0.5); });
  table.add("hardswish", composite<ops::hard_swish>);
  table.add("mish", composite<ops::mish>);
  table.add("softplus", softplus);
}

}  // namespace isobit::aten
