#include "ops/elementwise.hpp"

#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

template <Fn Function>
Value unary(const Call& c) {
  return ops::map(Function, {c.input()});
}

template <Fn Function>
Value binary(const Call& c) {
  return ops::map(Function, {c.input(0), c.input(1)});
}

template <Fn Function>
Value swapped(const Call& c) {
  return ops::map(Function, {c.input(1), c.input(0)});
}

template <Fn Function>
Value variadic(const Call& c) {
  return ops::fold(Function, c.inputs());
}

template <Value (*Formula)(Value)>
Value formula(const Call& c) {
  return Formula(c.input());
}

template <Fn Function>
Value rounding(const Call& c) {
  return is_float(c.input().dtype()) ? unary<Function>(c) : c.input();
}

Fn gelu_form(const Call& c) { return c.choice<Fn>("approximate", {{"none", Fn::gelu}, {"tanh", Fn::gelu_tanh}}); }

Value converted(const Call& c, DType dtype) {
  c.ignore({"saturate", "round_mode"});  // They concern 8-bit floats.
  return cast(c.input(), dtype);
}

Value clip(const Call& c) {
  Value x = c.input();
  if (c.has("min")) x = maximum(x, c.real("min"));
  if (c.has("max")) x = minimum(x, c.real("max"));
  if (c.has_input(1)) x = maximum(x, reshape(c.input(1), {}));
  if (c.has_input(2)) x = minimum(x, reshape(c.input(2), {}));
  return x;
}

/// Before opset 7, which brought NumPy's broadcasting, a vector of slopes runs along the channels.
Value prelu(const Call& c) {
  const Value x = c.input(0);
  const Value slope = c.input(1);
  const bool per_channel = c.opset() < 7 && slope.rank() == 1 && x.rank() > 2;
  return leaky_relu(x, per_channel ? with_trailing_axes(slope, x.rank() - 2) : slope);
}

void add_arithmetic(OperatorTable& table) {
  table.add("Abs", unary<Fn::abs>);
  table.add("Add", binary<Fn::add>);
  table.add("Ceil", rounding<Fn::ceil>);
  table.add("Clip", clip);
  table.add("Div", binary<Fn::div>);
  table.add("Floor", rounding<Fn::floor>);
  table.add("Max", variadic<Fn::max>);
  table.add("Mean", [](const Call& c) { return ops::average(c.inputs()); });
  table.add("Min", variadic<Fn::min>);
  table.add("Mod",
            [](const Call& c) { return c.flag("fmod") ? c.input(0) % c.input(1) : floor_mod(c.input(0), c.input(1)); });
  table.add("Mul", binary<Fn::mul>);
  table.add("Neg", unary<Fn::neg>);
  table.add("Pow", [](const Call& c) { return power(c.input(0), c.input(1)); });
  table.add("Reciprocal", [](const Call& c) { return 1 / c.input(); });
  table.add("Round", rounding<Fn::round>);
  table.add("Sign", formula<ops::sign>);
  table.add("Sqrt", unary<Fn::sqrt>);
  table.add("Sub", binary<Fn::sub>);
  table.add("Sum", variadic<Fn::add>);
}

void add_functions(OperatorTable& table) {
  table.add("Acos", formula<ops::acos>);
  table.add("Acosh", formula<ops::acosh>);
  table.add("Asin", formula<ops::asin>);
  table.add("Asinh", formula<ops::asinh>);
  table.add("Atan", unary<Fn::atan>);
  table.add("Atanh", formula<ops::atanh>);
  table.add("Cos", unary<Fn::cos>);
  table.add("Cosh", formula<ops::cosh>);
  table.add("Erf", unary<Fn::erf>);
  table.add("Exp", unary<Fn::exp>);
  table.add("Expm1", unary<Fn::expm1>);
  table.add("Log", formula<ops::logarithm>);
  table.add("Log1p", unary<Fn::log1p>);
  table.add("Sin", unary<Fn::sin>);
  table.add("Sinh", formula<ops::sinh>);
  table.add("Tan", formula<ops::tan>);
  table.add("Tanh", unary<Fn::tanh>);
}

void add_activations(OperatorTable& table) {
  table.add("Celu", [](const Call& c) { return celu(c.input(), c.real("alpha", 1)); });
  table.add("Elu", [](const Call& c) { return elu(c.input(), c.real("alpha", 1)); });
  table.add("GeGLU", [](const Call& c) {
    return rounded_once(c.input(0), [&](Value gate) { return ops::map(gelu_form(c), {gate}) * c.input(1); });
  });
  table.add("Gelu", [](const Call& c) { return ops::map(gelu_form(c), {c.input()}); });
  table.add("HardSigmoid",
            [](const Call& c) { return hard_sigmoid(c.input(), c.real("alpha", 0.2F), c.real("beta", 0.5)); });
  table.add("HardSwish", formula<ops::hard_swish>);
  table.add("LeakyRelu", [](const Call& c) { return leaky_relu(c.input(), c.real("alpha", 0.01F)); });
  table.add("Mish", formula<ops::mish>);
  table.add("PRelu", prelu);
  table.add("Relu", formula<ops::relu>);
  table.add("Selu",
            [](const Call& c) { return elu(c.input(), c.real("alpha", 1.6732632F), c.real("gamma", 1.050701F)); });
  table.add("Shrink", [](const Call& c) { return shrink(c.input(), c.real("lambd", 0.5), c.real("bias", 0)); });
  table.add("Sigmoid", unary<Fn::sigmoid>);
  table.add("Softplus", formula<ops::softplus>);
  table.add("Softsign", formula<ops::softsign>);
  table.add("SwiGLU", [](const Call& c) {
    return rounded_once(c.input(0), [&](Value gate) { return swish(gate, c.real("alpha", 1)) * c.input(1); });
  });
  table.add("Swish", [](const Call& c) { return swish(c.input(), c.real("alpha", 1)); });
  table.add("ThresholdedRelu", [](const Call& c) { return thresholded_relu(c.input(), c.real("alpha", 1)); });
}

void add_logic(OperatorTable& table) {
  table.add("And", binary<Fn::bit_and>);
  table.add("BitCast", [](const Call& c) { return ops::map(Fn::bitcast, {c.input()}, c.dtype("to")); });
  table.add("BitShift", [](const Call& c) {
    return ops::map(c.choice<Fn>("direction", {{"LEFT", Fn::shift_left}, {"RIGHT", Fn::shift_right}}),
                    {c.input(0), c.input(1)});
  });
  table.add("BitwiseAnd", binary<Fn::bit_and>);
  table.add("BitwiseNot", formula<ops::bit_not>);
  table.add("BitwiseOr", binary<Fn::bit_or>);
  table.add("BitwiseXor", binary<Fn::bit_xor>);
  table.add("Cast", [](const Call& c) { return converted(c, c.dtype("to")); });
  table.add("CastLike", [](const Call& c) { return converted(c, c.input(1).dtype()); });
  table.add("Equal", binary<Fn::equal>);
  table.add("Greater", swapped<Fn::less>);
  table.add("GreaterOrEqual", swapped<Fn::less_equal>);
  table.add("IsInf", [](const Call& c) {
    return is_infinite(c.input(), c.flag("detect_positive", true), c.flag("detect_negative", true));
  });
  table.add("IsNaN", unary<Fn::is_nan>);
  table.add("Less", binary<Fn::less>);
  table.add("LessOrEqual", binary<Fn::less_equal>);
  table.add("Not", [](const Call& c) { return !c.input(); });
  table.add("Or", binary<Fn::bit_or>);
  table.add("Where", [](const Call& c) { return select(c.input(0), c.input(1), c.input(2)); });
  table.add("Xor", binary<Fn::bit_xor>);
}

}  // namespace

void add_elementwise(OperatorTable& table) {
  add_arithmetic(table);
  add_functions(table);
  add_activations(table);
  add_logic(table);
}

}  // namespace isobit::onnx
