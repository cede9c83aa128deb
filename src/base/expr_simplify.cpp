// The operations that are not polynomial. Each simplifies as far as it can prove, and otherwise makes an atom.
#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>

#include "base/expr.hpp"
#include "base/expr_atoms.hpp"
#include "base/text.hpp"

namespace isobit {
namespace {

using Kind = Atom::Kind;
using Term = Expr::Term;
using Limits = std::numeric_limits<std::int64_t>;

bool before(const AtomPtr& a, const AtomPtr& b) { return compare(*a, *b) < 0; }

Expr as_expr(Term term) { return Expr(std::vector<Term>{std::move(term)}); }

/// The atom of `kind` that is all of `expr`, or null.
const Atom* whole_atom(const Expr& expr, Kind kind) {
  if (expr.terms().size() != 1) return nullptr;
  const Term& term = expr.terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 && term.factors[0]->kind == kind ? term.factors[0].get()
                                                                                            : nullptr;
}

std::optional<Term> divide_exactly(const Term& a, const Term& b) {
  if (b.coefficient == -1 && a.coefficient == Limits::min()) return std::nullopt;
  if (a.coefficient % b.coefficient != 0 || !std::ranges::includes(a.factors, b.factors, before)) return std::nullopt;
  Term quotient{a.coefficient / b.coefficient, {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors), before);
  return quotient;
}

struct Division {
  Expr quotient, remainder;
};

/// Long division: a = b * quotient + remainder.
Division divide(const Expr& a, const Expr& b) {
  Division result;
  for (Expr rest = a; !rest.terms().empty();) {
    const Term leading = rest.terms()[0];
    if (const std::optional<Term> part = divide_exactly(leading, b.terms()[0])) {
      result.quotient = result.quotient + as_expr(*part);
      rest = rest - as_expr(*part) * b;
    } else {
      result.remainder = result.remainder + as_expr(leading);
      rest = rest - as_expr(leading);
    }
  }
  return result;
}

bool is_below(const Expr& a, const Expr& limit) { return a.is_nonnegative() && (limit - a - 1).is_nonnegative(); }

Expr quotient_atom(const Expr& a, const Expr& b) {
  const Bounds top = a.bounds();
  const Bounds bottom = b.bounds();
  const std::int64_t least = std::max<std::int64_t>(bottom.low, 1);
  const std::int64_t most = std::max<std::int64_t>(bottom.high, 1);
  Bounds bounds{top.low == Limits::min() ? top.low : floor_quotient(top.low, top.low < 0 ? least : most),
                top.high == Limits::max() ? top.high : floor_quotient(top.high, top.high < 0 ? most : least)};
  if (bottom.low <= 0) bounds = {std::min<std::int64_t>(bounds.low, 0), std::max<std::int64_t>(bounds.high, 0)};
  return make_atom(Kind::floordiv, 0, a, b, bounds);
}

std::int64_t constant_term(const Expr& expr) {
  return !expr.terms().empty() && expr.terms().back().factors.empty() ? expr.terms().back().coefficient : 0;
}

/// floordiv(a, b) for a divisor of one term, which divides no term of `a`.
Expr divide_remainder(const Expr& a, const Expr& b) {
  if (is_below(a, b)) return 0;
  // floordiv(g*x + y, g*c) is floordiv(x, c) when 0 <= y < g.
  const Term& divisor = b.terms()[0];
  for (const Term& term : a.terms()) {
    if (term.coefficient == Limits::min()) continue;
    Term shared{std::gcd(term.coefficient, divisor.coefficient), {}};
    std::ranges::set_intersection(term.factors, divisor.factors, std::back_inserter(shared.factors), before);
    const Expr g = as_expr(shared);
    if (g == 1 || g == b) continue;
    auto [x, y] = divide(a, g);
    if (const std::optional<std::int64_t> step = g.constant()) {
      const std::int64_t whole = floor_quotient(constant_term(y), *step);
      x = x + whole;
      y = y - g * whole;
    }
    if (is_below(y, g)) return floordiv(x, divide(b, g).quotient);
  }
  const std::int64_t offset = constant_term(a);
  const Expr variable_part = a - offset;
  if (const Atom* inner = whole_atom(variable_part, Kind::floordiv)) {
    return floordiv(inner->a + inner->b * offset, inner->b * b);
  }
  return quotient_atom(a, b);
}

/// Whether `a` is `b`, or the atom of `kind` over operands that include `b`.
bool absorbs(Kind kind, const Expr& a, const Expr& b) {
  const Atom* atom = whole_atom(a, kind);
  return a == b || (atom != nullptr && (absorbs(kind, atom->a, b) || absorbs(kind, atom->b, b)));
}

bool is_at_most(const Expr& a, const Expr& b) {
  if (a.bounds().high != Limits::max() && a.bounds().high <= b.bounds().low) return true;
  if (a.constant() || b.constant()) {
    // Subtracting the ends of int64, which ONNX uses for "to the end", would overflow.
    const Bounds bounds = (a.constant() ? a : b).bounds();
    if (bounds.high > kLargestSize || bounds.low < -kLargestSize) return b == Limits::max();
  }
  return absorbs(Kind::min, a, b) || absorbs(Kind::max, b, a) || (b - a).is_nonnegative();
}

Expr commutative_atom(Kind kind, const Expr& a, const Expr& b, Bounds bounds) {
  return compare(a, b) < 0 ? make_atom(kind, 0, a, b, bounds) : make_atom(kind, 0, b, a, bounds);
}

bool cannot_be_one(const Expr& size) { return size.bounds().low > 1 || size.bounds().high < 1; }

/// Whether `a` is min(n, c) with c >= 1. It then broadcasts against n only to n, as in a slice of a position table.
bool is_capped(const Expr& a, const Expr& n) {
  const Atom* least = whole_atom(a, Kind::min);
  if (least == nullptr) return false;
  return (least->a == n && least->b.bounds().low >= 1) || (least->b == n && least->a.bounds().low >= 1);
}

}  // namespace

Bounds Expr::tight_bounds() const {
  Bounds best = bounds();
  for (const Term& term : terms()) {
    if (term.factors.size() != 1 || term.factors[0]->kind != Kind::floordiv) continue;
    const Atom& quotient = *term.factors[0];
    const std::int64_t divisor = quotient.b.constant().value_or(0);
    if (divisor == 0 || term.coefficient % divisor != 0) continue;
    // c * floordiv(a, c) is a minus a remainder, which an index that nothing else uses stands for.
    const Expr rest = *this - as_expr(term) + (quotient.a - index(-1, divisor)) * (term.coefficient / divisor);
    const Bounds other = rest.bounds();
    best = {std::max(best.low, other.low), std::min(best.high, other.high)};
  }
  return best;
}

Expr floordiv(const Expr& a, const Expr& b) {
  if (b == 1) return a;
  if (a == 0 || b.bounds().high <= 0) return 0;
  auto [quotient, remainder] = divide(a, b);
  if (b.terms().size() > 1 || b.terms()[0].coefficient < 0) {
    return remainder == 0 || is_below(remainder, b) ? quotient : quotient_atom(a, b);
  }
  if (const std::optional<std::int64_t> divisor = b.constant()) {
    if (const std::optional<std::int64_t> rest = remainder.constant())
      return quotient + floor_quotient(*rest, *divisor);
    if (is_below(remainder, b)) return quotient;
    const std::int64_t whole = floor_quotient(constant_term(remainder), *divisor);
    quotient = quotient + whole;
    remainder = remainder - b * whole;
  }
  return remainder == 0 ? quotient : quotient + divide_remainder(remainder, b);
}

Expr min(const Expr& a, const Expr& b) {
  if (is_at_most(a, b)) return a;
  if (is_at_most(b, a)) return b;
  const Bounds x = a.bounds();
  const Bounds y = b.bounds();
  return commutative_atom(Kind::min, a, b, {std::min(x.low, y.low), std::min(x.high, y.high)});
}

Expr max(const Expr& a, const Expr& b) {
  if (is_at_most(a, b)) return b;
  if (is_at_most(b, a)) return a;
  const Bounds x = a.bounds();
  const Bounds y = b.bounds();
  return commutative_atom(Kind::max, a, b, {std::max(x.low, y.low), std::max(x.high, y.high)});
}

Expr common(const Expr& a, const Expr& b) {
  if (a == 1) return b;
  if (b == 1 || cannot_be_one(a) || absorbs(Kind::common, a, b)) return a;
  if (cannot_be_one(b) || absorbs(Kind::common, b, a)) return b;
  if (is_capped(a, b)) return b;
  if (is_capped(b, a)) return a;
  const Bounds x = a.bounds();
  const Bounds y = b.bounds();
  return commutative_atom(Kind::common, a, b, {std::min(x.low, y.low), std::max(x.high, y.high)});
}

Expr apply(Kind kind, const Expr& a, const Expr& b) {
  switch (kind) {
    case Kind::floordiv: return floordiv(a, b);
    case Kind::min: return min(a, b);
    case Kind::max: return max(a, b);
    default: invariant(kind == Kind::common, "a variable has no operands"); return common(a, b);
  }
}

}  // namespace isobit
