// Elementwise operators that are formulas. The others are one ops::map.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

Value relu(Value x);
Value leaky_relu(Value x, const Operand& slope);
Value thresholded_relu(Value x, double threshold);
/// scale * (x above 0, and otherwise alpha * (exp(x) - 1)). SELU is this with its two constants.
Value elu(Value x, double alpha, double scale = 1);
Value celu(Value x, double alpha);
Value hard_sigmoid(Value x, double slope, double offset);
Value hard_swish(Value x);
/// x * sigmoid(alpha * x)
Value swish(Value x, double alpha);
Value softplus(Value x);
Value softsign(Value x);
Value mish(Value x);
Value shrink(Value x, double threshold, double bias);

Value tan(Value x);
Value asin(Value x);
Value acos(Value x);
Value sinh(Value x);
Value cosh(Value x);
Value asinh(Value x);
Value acosh(Value x);
Value atanh(Value x);

/// -1, 0 or 1. A zero or a NaN stays as it is.
Value sign(Value x);
Value is_infinite(Value x, bool positive, bool negative);
Value bit_not(Value x);
/// The result has the base's type, whatever the exponent's.
Value power(Value base, Value exponent);
/// The remainder with the divisor's sign, as in Python. `a % b` has the dividend's, as in C.
Value floor_mod(Value a, const Operand& b);
/// Combines the operands from left to right.
Value fold(Fn fn, const Values& operands);
Value average(const Values& operands);

}  // namespace isobit::ops
