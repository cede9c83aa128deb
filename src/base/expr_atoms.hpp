// What the two halves of Expr's implementation share.
#pragma once

#include <cstdint>

#include "base/expr.hpp"

namespace isobit {

Expr make_atom(Atom::Kind kind, int id, Expr a, Expr b, Bounds bounds);

/// A total order that is the same in every process: negative, zero or positive.
int compare(const Atom& a, const Atom& b);
int compare(const Expr& a, const Expr& b);

constexpr std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  if (b <= 0) return 0;
  return a / b - (a % b < 0 ? 1 : 0);
}

}  // namespace isobit
