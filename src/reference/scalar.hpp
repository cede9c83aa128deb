// The scalar functions of the IR, from libm and plain integer arithmetic.
#pragma once

#include <cmath>

#include "ir/function.hpp"
#include "reference/array.hpp"

namespace isobit::reference {

/// `fn` of operands of type `operands`. A float result is not rounded; an integer is wrapped to `result`.
Cell evaluate(ir::Fn fn, DType operands, DType result, Cell a, Cell b = 0, Cell c = 0);

/// NaN if either is, and -0 before +0.
inline double least(double a, double b) {
  if (a != b && !std::isunordered(a, b)) return a < b ? a : b;
  return a != b ? a + b : std::signbit(a) ? a : b;
}

/// What reducing nothing gives.
Cell identity(ir::Fn fn, DType dtype);

/// The nearest value of a float type.
double rounded(double value, DType dtype);

}  // namespace isobit::reference
