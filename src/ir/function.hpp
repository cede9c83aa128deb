// The scalar functions that a map applies. kernels/math defines each under the same name.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

// clang-format off
/// Floats only. A result of 16 bits uses the form in math::coarse.
#define ISOBIT_COARSE_FUNCTIONS(X) X(exp) X(tanh) X(sigmoid) X(erf) X(gelu) X(gelu_tanh) X(silu)
#define ISOBIT_FLOAT_FUNCTIONS(X) X(sqrt) X(floor) X(ceil) X(round) X(trunc) X(expm1) X(log) X(log1p) X(sin) X(cos) X(atan)
#define ISOBIT_UNARY_FUNCTIONS(X) X(neg) X(abs)
#define ISOBIT_BINARY_FUNCTIONS(X) X(add) X(sub) X(mul) X(div) X(rem) X(pow) X(min) X(max)
/// Integers and bool only.
#define ISOBIT_BIT_FUNCTIONS(X) X(bit_and) X(bit_or) X(bit_xor) X(shift_left) X(shift_right)
#define ISOBIT_COMPARISONS(X) X(equal) X(less) X(less_equal)
/// select(condition, a, b). bitcast keeps the bits of a type of the same size.
#define ISOBIT_ALL_FUNCTIONS(X) \
  X(cast) X(bitcast) X(select) X(fma) X(is_nan) ISOBIT_COARSE_FUNCTIONS(X) ISOBIT_FLOAT_FUNCTIONS(X) \
  ISOBIT_UNARY_FUNCTIONS(X) ISOBIT_BINARY_FUNCTIONS(X) ISOBIT_BIT_FUNCTIONS(X) ISOBIT_COMPARISONS(X)
// clang-format on

namespace isobit::ir {

enum class Fn : std::uint8_t {
#define ISOBIT_ENUMERATOR(name) name,
  ISOBIT_ALL_FUNCTIONS(ISOBIT_ENUMERATOR)
#undef ISOBIT_ENUMERATOR
};

constexpr int kFnCount = static_cast<int>(Fn::less_equal) + 1;

std::string_view name_of(Fn fn);

constexpr bool is_among(Fn fn, std::initializer_list<Fn> functions) {
  bool found = false;
  for (const Fn other : functions) found = found || other == fn;
  return found;
}

#define ISOBIT_LISTED(name) Fn::name,
constexpr bool has_coarse_form(Fn fn) { return is_among(fn, {ISOBIT_COARSE_FUNCTIONS(ISOBIT_LISTED)}); }
constexpr bool needs_floats(Fn fn) {
  return has_coarse_form(fn) || is_among(fn, {ISOBIT_FLOAT_FUNCTIONS(ISOBIT_LISTED) Fn::is_nan});
}
constexpr bool needs_integers(Fn fn) { return is_among(fn, {ISOBIT_BIT_FUNCTIONS(ISOBIT_LISTED)}); }
constexpr bool yields_bool(Fn fn) { return is_among(fn, {ISOBIT_COMPARISONS(ISOBIT_LISTED) Fn::is_nan}); }
constexpr int arity(Fn fn) {
  if (fn == Fn::select || fn == Fn::fma) return 3;
  const bool is_binary = is_among(fn, {ISOBIT_BINARY_FUNCTIONS(ISOBIT_LISTED) ISOBIT_COMPARISONS(ISOBIT_LISTED)});
  return is_binary || needs_integers(fn) ? 2 : 1;
}
#undef ISOBIT_LISTED
constexpr bool is_commutative(Fn fn) {
  return is_among(fn, {Fn::add, Fn::mul, Fn::min, Fn::max, Fn::equal, Fn::bit_and, Fn::bit_or, Fn::bit_xor});
}
constexpr bool rounds_to_integer(Fn fn) { return is_among(fn, {Fn::floor, Fn::ceil, Fn::round, Fn::trunc}); }

}  // namespace isobit::ir
