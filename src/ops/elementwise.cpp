#include "ops/elementwise.hpp"

#include <cmath>
#include <numbers>

#include "base/errors.hpp"

namespace isobit::ops {
namespace {

/// Beyond this, x² + 1 is x² in float64.
constexpr double kHuge = 1e9;
constexpr double kExactInFloat32 = 0x1p24;

Value expm1(Value x) { return map(Fn::expm1, {x}); }
Value log1p(Value x) { return map(Fn::log1p, {x}); }
Value atan(Value x) { return map(Fn::atan, {x}); }

/// An odd function, from its value at |x|.
Value with_sign_of(Value x, Value magnitude) {
  return select(less(x, 0), -magnitude, select(equal(x, 0), x, magnitude));
}

/// exp(x) / 2, which stays finite a little longer than exp(x).
Value half_exp(Value x) {
  const Value root = exp(x * 0.5);
  return root * 0.5 * root;
}

/// Exporters cast an exponent to the base's type.
Value before_casts(Value x) {
  while (ir::is_view(x.node().op) || (x.node().is(Fn::cast) && is_float(x.dtype()))) x = x.sibling(x.node().inputs[0]);
  return x;
}

/// A power that has a formula of its own.
OptionalValue simple_power(Value base, double exponent) {
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return map(Fn::mul, {map(Fn::mul, {base, base}, compute_type(base.dtype())), base}, base.dtype());
  if (exponent == 0.5) return sqrt(base);
  if (exponent == -1) return 1 / base;
  return std::nullopt;
}

}  // namespace

Value relu(Value x) { return maximum(x, 0); }

Value leaky_relu(Value x, const Operand& slope) {
  const Value factor = slope.as(x.builder(), is_half(x.dtype()) ? DType::f32 : x.dtype());
  return select(less(x, 0), map(Fn::mul, {x, factor}, x.dtype()), x);
}

Value thresholded_relu(Value x, double threshold) { return select(less(threshold, widen(x)), x, 0); }

Value elu(Value x, double alpha, double scale) {
  return rounded_once(x, [&](Value v) {
    const Value y = select(less(v, 0), expm1(v) * alpha, v);
    return scale == 1 ? y : y * scale;
  });
}

Value celu(Value x, double alpha) {
  return rounded_once(x, [&](Value v) { return maximum(v, 0) + minimum(expm1(v / alpha) * alpha, 0); });
}

Value hard_sigmoid(Value x, double slope, double offset) {
  return rounded_once(x, [&](Value v) { return clamp(v * slope + offset, 0, 1); });
}

Value hard_swish(Value x) {
  return rounded_once(x, [](Value v) { return v * hard_sigmoid(v, 1.0 / 6, 0.5); });
}

Value swish(Value x, double alpha) {
  if (alpha == 1) return map(Fn::silu, {x});
  return rounded_once(x, [&](Value v) { return v * map(Fn::sigmoid, {v * alpha}); });
}

Value softplus(Value x) {
  return rounded_once(x, [](Value v) { return relu(v) + log1p(exp(-abs(v))); });
}

Value softsign(Value x) {
  return rounded_once(x, [](Value v) { return v / (abs(v) + 1); });
}

Value mish(Value x) {
  return rounded_once(x, [](Value v) { return v * map(Fn::tanh, {softplus(v)}); });
}

Value shrink(Value x, double threshold, double bias) {
  if (!is_float(x.dtype())) return cast(shrink(cast(x, DType::f64), threshold, bias), x.dtype());
  return rounded_once(
      x, [&](Value v) { return select(less(v, -threshold), v + bias, select(less(threshold, v), v - bias, 0)); });
}

Value tan(Value x) {
  return rounded_once(x, [](Value v) { return map(Fn::sin, {v}) / map(Fn::cos, {v}); });
}

Value asin(Value x) {
  return rounded_once(x, [](Value v) { return atan(v / sqrt((1 - v) * (1 + v))); });
}

Value acos(Value x) {
  return rounded_once(x, [](Value v) { return atan(sqrt((1 - v) / (1 + v))) * 2; });
}

Value sinh(Value x) {
  return rounded_once(x, [](Value v) {
    const Value t = expm1(abs(v));
    return with_sign_of(v, select(less(t, kHuge), (t + t / (t + 1)) * 0.5, half_exp(abs(v))));
  });
}

Value cosh(Value x) {
  return rounded_once(x, [](Value v) { return half_exp(v) + half_exp(-v); });
}

Value asinh(Value x) {
  return rounded_once(x, [](Value v) {
    const Value a = abs(v);
    return with_sign_of(v,
                        select(less(a, kHuge), log1p(a + a * a / (sqrt(a * a + 1) + 1)), log(a) + std::numbers::ln2));
  });
}

Value acosh(Value x) {
  return rounded_once(x, [](Value v) {
    return select(less(v, kHuge), log1p(v - 1 + sqrt(v - 1) * sqrt(v + 1)), log(v) + std::numbers::ln2);
  });
}

Value atanh(Value x) {
  return rounded_once(x, [](Value v) { return (log1p(v) - log1p(-v)) * 0.5; });
}

Value sign(Value x) { return select(less(0, x), 1, select(less(x, 0), -1, x)); }

Value is_infinite(Value x, bool positive, bool negative) {
  if (!positive && !negative) return full(x.builder(), DType::boolean, x.shape(), 0);
  return equal(positive && negative ? abs(x) : x, positive ? kInfinity : -kInfinity);
}

Value bit_not(Value x) { return map(Fn::bit_xor, {x, -1}); }

Value power(Value base, Value exponent) {
  const DType dtype = base.dtype();
  if (!is_float(dtype)) {
    const DType wide = is_float(exponent.dtype()) ? DType::f64 : compute_type(dtype);
    return cast(map(Fn::pow, {cast(base, wide), cast(exponent, wide)}), dtype);
  }
  base = base.sibling(base.builder().broadcast(base.id(), Builder::common_shape(base.shape(), exponent.shape())));
  const Value source = before_casts(exponent);
  const std::optional<double> fixed = ir::uniform_value(source.builder(), source.id());
  // An integer may be a size, and then its power must not depend on whether it is known. Squares and cubes are as wide
  // as any other power, so only they may take the short way.
  const bool may_be_size = is_integer(source.dtype());
  if (fixed && (!may_be_size || fixed == 2 || fixed == 3)) {
    if (const OptionalValue simple = simple_power(base, *fixed)) return *simple;
  }
  const Value real = exponent.dtype() == dtype ? exponent : cast(exponent, compute_type(dtype));
  Value result = map(Fn::pow, {base, real}, dtype);
  for (const double special : {-1, 1, 2, 3}) {
    if (may_be_size && fixed.value_or(special) == special)
      result = select(equal(real, special), simple_power(base, special).value_or(result), result);
  }
  if (is_float(exponent.dtype()) || size_of(exponent.dtype()) < 4 || (fixed && std::fabs(*fixed) <= kExactInFloat32))
    return result;
  // A large integer becomes even as a float, and would lose the sign of a negative base.
  return select(less(base, 0) & equal(exponent & 1, 1), -abs(result), result);
}

Value floor_mod(Value a, const Operand& b) {
  const Value divisor = b.as(a.builder(), a.dtype());
  const Value rest = a % divisor;
  const Value opposite = (less(rest, 0) & less(0, divisor)) | (less(0, rest) & less(divisor, 0));
  const Value result = select(opposite, rest + divisor, rest);
  return is_float(a.dtype()) ? select(equal(rest, 0), sign(divisor) * 0, result) : result;
}

Value fold(Fn fn, const Values& operands) {
  if (operands.empty()) reject("there is no operand");
  const DType dtype = operands[0].dtype();
  Value total = operands[0];
  for (std::size_t i = 1; i < operands.size(); ++i) {
    total = map(fn, {total, operands[i]}, is_half(dtype) && i + 1 < operands.size() ? DType::f32 : dtype);
  }
  return total;
}

Value average(const Values& operands) {
  if (operands.empty()) reject("there is no operand");
  return rounded_once(operands[0], [&](Value first) {
    Values wide = operands;
    wide[0] = first;
    return fold(Fn::add, wide) / std::ssize(operands);
  });
}

}  // namespace isobit::ops
