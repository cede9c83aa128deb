// Arithmetic, activations and reductions.
#include "ops/elementwise.hpp"

#include <algorithm>

#include "mxnet/operators.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::mxnet {
namespace {

template <Fn Function>
Value unary(const Call& c) {
  return ops::map(Function, {c.input()});
}

template <Value (*Formula)(Value)>
Value formula(const Call& c) {
  return Formula(c.input());
}

template <Fn Function>
Value binary(const Call& c) {
  return ops::map(Function, {c.input(0), c.input(1)});
}

double scalar_of(const Call& c) {
  c.ignore({"is_int"});
  return c.real("scalar");
}

template <Fn Function>
Value with_scalar(const Call& c) {
  return ops::map(Function, {c.input(), scalar_of(c)});
}

template <Fn Function>
Value scalar_first(const Call& c) {
  return ops::map(Function, {scalar_of(c), c.input()});
}

Value identity(const Call& c) { return c.input(); }
Value sigmoid(Value x) { return ops::map(Fn::sigmoid, {x}); }
Value tanh(Value x) { return ops::map(Fn::tanh, {x}); }
Value square(Value x) { return x * x; }
Value reciprocal(Value x) { return 1 / x; }
Value rsqrt(Value x) {
  return rounded_once(x, [](Value v) { return 1 / sqrt(v); });
}

Value activation(const Call& c) {
  if (!c.has("act_type")) c.refuse("act_type");
  return c.choice<Value (*)(Value)>("act_type", {{"relu", ops::relu},
                                                 {"sigmoid", sigmoid},
                                                 {"tanh", tanh},
                                                 {"softrelu", ops::softplus},
                                                 {"softsign", ops::softsign}})(c.input());
}

Value leaky_relu(const Call& c) {
  enum class Kind : std::uint8_t { leaky, prelu, rrelu, elu, selu, gelu };
  using enum Kind;
  constexpr double kSeluAlpha = 1.6732632423543772;
  constexpr double kSeluScale = 1.0507009873554805;
  const Value x = c.input();
  const double slope = c.real("slope", 0.25);
  const double mean_slope = (c.real("lower_bound", 0.125) + c.real("upper_bound", 0.334)) / 2;
  switch (c.choice<Kind>(
      "act_type",
      {{"leaky", leaky}, {"prelu", prelu}, {"rrelu", rrelu}, {"elu", elu}, {"selu", selu}, {"gelu", gelu}})) {
    case leaky: return ops::leaky_relu(x, slope);
    case rrelu: return ops::leaky_relu(x, mean_slope);
    case elu: return ops::elu(x, slope);
    case selu: return ops::elu(x, kSeluAlpha, kSeluScale);
    case gelu: return ops::map(Fn::gelu, {x});
    case prelu: break;
  }
  // The slopes start at the channel axis.
  const Value slopes = c.input(1);
  return ops::leaky_relu(x, with_trailing_axes(slopes, std::max(x.rank() - 1 - slopes.rank(), 0)));
}

Value dropout(const Call& c) {
  c.ignore({"p", "axes"});
  if (c.choice<bool>("mode", {{"training", false}, {"always", true}}) && c.real("p", 0.5) != 0) c.refuse("mode");
  return c.input();
}

Value add_n(const Call& c) {
  c.ignore({"num_args"});
  return ops::fold(Fn::add, c.inputs());
}

/// The losses of the Module interface, which predict in inference.
template <Value (*Prediction)(const Call&)>
Value regression(const Call& c) {
  c.ignore({"grad_scale"});
  return Prediction(c);
}

template <Value (*Reduction)(Value, const Ints&)>
Value reduction(const Call& c) {
  const Value x = c.input();
  Ints axes = c.integers("axis");
  for (std::int64_t& axis : axes) axis = x.axis(axis);
  if (c.flag("exclude") || axes.empty()) {
    Ints others = ops::axis_range(0, x.rank());
    std::erase_if(others, [&](std::int64_t axis) { return std::ranges::count(axes, axis) != 0; });
    axes = others;
  }
  const Value kept = Reduction(x, axes);
  if (c.flag("keepdims")) return kept;
  // MXNet has no scalars.
  return std::ssize(axes) == x.rank() ? reshape(kept, {1}) : squeeze(kept, axes);
}

template <Fn Function>
Value reduce_by(Value x, const Ints& axes) {
  return reduce(Function, x, axes);
}

}  // namespace

OperatorTable elementwise_operators() {
  OperatorTable table{
      {"Activation", {activation}},
      {"BlockGrad", {identity}},
      {"Dropout", {dropout}},
      {"LinearRegressionOutput", {regression<identity>}},
      {"LogisticRegressionOutput", {regression<formula<sigmoid>>}},
      {"MAERegressionOutput", {regression<identity>}},
      {"_copy", {identity}},
      {"abs", {unary<Fn::abs>}},
      {"ceil", {unary<Fn::ceil>}},
      {"clip", {[](const Call& c) { return clamp(c.input(), c.real("a_min"), c.real("a_max")); }}},
      {"cos", {unary<Fn::cos>}},
      {"erf", {unary<Fn::erf>}},
      {"exp", {unary<Fn::exp>}},
      {"floor", {unary<Fn::floor>}},
      {"hard_sigmoid",
       {[](const Call& c) { return hard_sigmoid(c.input(), c.real("alpha", 0.2), c.real("beta", 0.5)); }}},
      {"log", {unary<Fn::log>}},
      {"negative", {unary<Fn::neg>}},
      {"reciprocal", {formula<reciprocal>}},
      {"relu", {formula<ops::relu>}},
      {"rsqrt", {formula<rsqrt>}},
      {"sigmoid", {unary<Fn::sigmoid>}},
      {"sign", {formula<ops::sign>}},
      {"sin", {unary<Fn::sin>}},
      {"softsign", {formula<ops::softsign>}},
      {"sqrt", {unary<Fn::sqrt>}},
      {"square", {formula<square>}},
      {"tanh", {unary<Fn::tanh>}},

      {"add_n", {add_n}},
      {"elemwise_add", {binary<Fn::add>}},
      {"elemwise_sub", {binary<Fn::sub>}},
      {"elemwise_mul", {binary<Fn::mul>}},
      {"elemwise_div", {binary<Fn::div>}},
      {"_maximum", {binary<Fn::max>}},
      {"_minimum", {binary<Fn::min>}},
      {"_power", {binary<Fn::pow>}},
      {"broadcast_add", {binary<Fn::add>}},
      {"broadcast_sub", {binary<Fn::sub>}},
      {"broadcast_mul", {binary<Fn::mul>}},
      {"broadcast_div", {binary<Fn::div>}},
      {"broadcast_maximum", {binary<Fn::max>}},
      {"broadcast_minimum", {binary<Fn::min>}},
      {"broadcast_power", {binary<Fn::pow>}},
      {"_plus_scalar", {with_scalar<Fn::add>}},
      {"_minus_scalar", {with_scalar<Fn::sub>}},
      {"_rminus_scalar", {scalar_first<Fn::sub>}},
      {"_mul_scalar", {with_scalar<Fn::mul>}},
      {"_div_scalar", {with_scalar<Fn::div>}},
      {"_rdiv_scalar", {scalar_first<Fn::div>}},
      {"_maximum_scalar", {with_scalar<Fn::max>}},
      {"_minimum_scalar", {with_scalar<Fn::min>}},
      {"_power_scalar", {with_scalar<Fn::pow>}},
      {"_rpower_scalar", {scalar_first<Fn::pow>}},
  };
  for (auto& [name, entry] : table) entry.role = Role::elementwise;
  table.insert({
      {"LeakyReLU", {leaky_relu, Role::per_channel}},
      {"max", {reduction<reduce_by<Fn::max>>}},
      {"mean", {reduction<ops::mean>}},
      {"min", {reduction<reduce_by<Fn::min>>}},
      {"prod", {reduction<reduce_by<Fn::mul>>}},
      {"sum", {reduction<ops::sum>}},
  });
  return table;
}

}  // namespace isobit::mxnet
