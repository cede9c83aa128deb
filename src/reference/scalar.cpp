#include "reference/scalar.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/text.hpp"

namespace isobit::reference {
namespace {

using ir::Fn;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

int bits_of(DType dtype) { return static_cast<int>(8 * size_of(dtype)); }

Cell wrapped(Cell value, DType dtype) {
  if (dtype == DType::boolean) return value != 0 ? 1 : 0;
  const int spare = 64 - bits_of(dtype);
  const std::uint64_t high = static_cast<std::uint64_t>(value) << spare;
  return is_signed(dtype) ? static_cast<Cell>(high) >> spare : static_cast<Cell>(high >> spare);
}

Cell largest(DType dtype) {
  if (dtype == DType::boolean) return 1;
  return static_cast<Cell>(~std::uint64_t{0} >> (64 - bits_of(dtype) + (is_signed(dtype) ? 1 : 0)));
}

Cell smallest(DType dtype) { return is_signed(dtype) ? -largest(dtype) - 1 : 0; }

Cell converted(Cell value, DType from, DType to) {
  if (!is_float(from)) {
    if (!is_float(to)) return wrapped(value, to);
    return cell_of(from == DType::u64 ? static_cast<double>(static_cast<std::uint64_t>(value))
                                      : static_cast<double>(value));
  }
  const double real = real_of(value);
  if (is_float(to)) return value;
  if (to == DType::boolean) return real != 0 ? 1 : 0;
  if (std::isnan(real)) return 0;
  if (real <= static_cast<double>(smallest(to))) return smallest(to);
  if (real >= std::ldexp(1.0, bits_of(to) - (is_signed(to) ? 1 : 0))) return largest(to);
  return is_signed(to) ? static_cast<Cell>(real) : static_cast<Cell>(static_cast<std::uint64_t>(real));
}

Cell reinterpreted(Cell value, DType from, DType to) {
  Tensor stored = to_tensor({.dtype = from, .cells = &value}, from);
  stored.dtype = to;
  return *to_array(stored).cells;
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

double on_reals(Fn fn, double a, double b, double c) {
  switch (fn) {
    case Fn::fma: return std::fma(a, b, c);
    case Fn::exp: return std::exp(a);
    case Fn::tanh: return std::tanh(a);
    case Fn::sigmoid: return logistic(a);
    case Fn::erf: return std::erf(a);
    case Fn::gelu: return 0.5 * a * std::erfc(-a / std::numbers::sqrt2);
    case Fn::gelu_tanh: return a * logistic(2 * std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a));
    case Fn::silu: return a * logistic(a);
    case Fn::sqrt: return std::sqrt(a);
    case Fn::floor: return std::floor(a);
    case Fn::ceil: return std::ceil(a);
    case Fn::round: return std::nearbyint(a);
    case Fn::trunc: return std::trunc(a);
    case Fn::expm1: return std::expm1(a);
    case Fn::log: return std::log(a);
    case Fn::log1p: return std::log1p(a);
    case Fn::sin: return std::sin(a);
    case Fn::cos: return std::cos(a);
    case Fn::atan: return std::atan(a);
    case Fn::neg: return -a;
    case Fn::abs: return std::fabs(a);
    case Fn::add: return a + b;
    case Fn::sub: return a - b;
    case Fn::mul: return a * b;
    case Fn::div: return a / b;
    case Fn::rem: return std::fmod(a, b);
    case Fn::pow: return std::pow(a, b);
    case Fn::min: return least(a, b);
    case Fn::max: return -least(-a, -b);
    case Fn::is_nan: return std::isnan(a) ? 1 : 0;
    case Fn::equal: return a == b ? 1 : 0;
    case Fn::less: return a < b ? 1 : 0;
    case Fn::less_equal: return a <= b ? 1 : 0;
    default: fail("internal error: {} does not take floats.", name_of(fn));
  }
}

/// Holds every int64 and every uint64, so that one function serves both.
using Wide = __int128;

Wide wrapping_product(Wide a, Wide b) { return static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b); }

Wide integer_power(Wide base, Wide exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? integer_power(base, -exponent) : 0;
  if (exponent == 0) return 1;
  return wrapping_product(integer_power(wrapping_product(base, base), exponent / 2), exponent % 2 == 1 ? base : 1);
}

Wide on_integers(Fn fn, Wide a, Wide b, Wide c) {
  const int shift = b < 0 || b > 64 ? 64 : static_cast<int>(b);
  switch (fn) {
    case Fn::fma: return wrapping_product(a, b) + c;
    case Fn::neg: return -a;
    case Fn::abs: return a < 0 ? -a : a;
    case Fn::add: return a + b;
    case Fn::sub: return a - b;
    case Fn::mul: return wrapping_product(a, b);
    case Fn::div: return b == 0 ? 0 : a / b;
    case Fn::rem: return b == 0 ? 0 : a % b;
    case Fn::pow: return integer_power(a, b);
    case Fn::min: return std::min(a, b);
    case Fn::max: return std::max(a, b);
    case Fn::bit_and: return a & b;
    case Fn::bit_or: return a | b;
    case Fn::bit_xor: return a ^ b;
    case Fn::shift_left: return a << shift;
    case Fn::shift_right: return a >> shift;
    case Fn::equal: return a == b ? 1 : 0;
    case Fn::less: return a < b ? 1 : 0;
    case Fn::less_equal: return a <= b ? 1 : 0;
    default: fail("internal error: {} does not take integers.", name_of(fn));
  }
}

}  // namespace

Cell evaluate(Fn fn, DType operands, DType result, Cell a, Cell b, Cell c) {
  if (fn == Fn::cast) return converted(a, operands, result);
  if (fn == Fn::bitcast) return reinterpreted(a, operands, result);
  if (fn == Fn::select) return converted(a != 0 ? b : c, operands, result);
  if (is_float(operands)) {
    const double value = on_reals(fn, real_of(a), real_of(b), real_of(c));
    return yields_bool(fn) ? static_cast<Cell>(value) : cell_of(value);
  }
  const auto wide = [&](Cell cell) {
    return operands == DType::u64 ? Wide{static_cast<std::uint64_t>(cell)} : Wide{cell};
  };
  return wrapped(static_cast<Cell>(on_integers(fn, wide(a), wide(b), wide(c))), result);
}

Cell identity(Fn fn, DType dtype) {
  if (fn == Fn::min) return is_float(dtype) ? cell_of(kInfinity) : largest(dtype);
  if (fn == Fn::max) return is_float(dtype) ? cell_of(-kInfinity) : smallest(dtype);
  return converted(fn == Fn::mul ? 1 : 0, DType::i64, dtype);
}

double rounded(double value, DType dtype) {
  if (is_quantised_integer(dtype)) {
    const double lowest = dtype == kQInt8 ? -128 : 0;
    return std::isnan(value) ? 0 : std::nearbyint(std::clamp(value, lowest, lowest + 255)) + 0.0;
  }
  if (dtype == kFloat8) value = std::clamp(value, -448.0, 448.0);
  if (dtype == DType::f64 || !std::isfinite(value) || value == 0) return value;
  if (dtype == DType::f32) return static_cast<float>(value);
  const int fraction_bits = dtype == kFloat8 ? 3 : dtype == DType::f16 ? 10 : 7;
  const int highest_exponent = dtype == kFloat8 ? 8 : dtype == DType::f16 ? 15 : 127;
  const int unit = std::max(std::ilogb(value), dtype == kFloat8 ? -6 : 1 - highest_exponent) - fraction_bits;
  const double result = std::ldexp(std::nearbyint(std::ldexp(value, -unit)), unit);
  return std::fabs(result) < std::ldexp(2.0, highest_exponent) ? result : std::copysign(kInfinity, value);
}

}  // namespace isobit::reference
