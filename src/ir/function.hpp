// The scalar functions that a map applies. kernels/math defines each under the same name.
#pragma once

#include <cstdint>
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

constexpr bool has_coarse_form(Fn fn) { return fn >= Fn::exp && fn <= Fn::silu; }
constexpr bool needs_floats(Fn fn) { return fn >= Fn::is_nan && fn <= Fn::atan; }
constexpr bool needs_integers(Fn fn) { return fn >= Fn::bit_and && fn <= Fn::shift_right; }
constexpr bool yields_bool(Fn fn) { return fn == Fn::is_nan || fn >= Fn::equal; }
constexpr int arity(Fn fn) { return fn == Fn::select || fn == Fn::fma ? 3 : fn >= Fn::add ? 2 : 1; }
constexpr bool is_commutative(Fn fn) {
  return fn == Fn::add || fn == Fn::mul || fn == Fn::min || fn == Fn::max || fn == Fn::equal ||
         (fn >= Fn::bit_and && fn <= Fn::bit_xor);
}

}  // namespace isobit::ir
