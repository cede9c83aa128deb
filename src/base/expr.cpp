// Polynomial arithmetic, bounds, substitution and printing. Division, min and max are in expr_simplify.cpp.
#include "base/expr.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "base/expr_atoms.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"

namespace isobit {
namespace {

using Kind = Atom::Kind;
using Term = Expr::Term;
using Limits = std::numeric_limits<std::int64_t>;

[[noreturn]] void overflow() { fail("a size overflows 64 bits. Check the shapes in the model and its inputs."); }

std::int64_t checked_sum(std::int64_t a, std::int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) overflow();
  return a;
}

std::int64_t checked_product(std::int64_t a, std::int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) overflow();
  return a;
}

std::int64_t saturated_product(std::int64_t a, std::int64_t b) {
  const bool negative = (a < 0) != (b < 0);
  const bool unbounded = a != 0 && b != 0 && (std::max(a, b) == Limits::max() || std::min(a, b) == Limits::min());
  if (unbounded || __builtin_mul_overflow(a, b, &a)) return negative ? Limits::min() : Limits::max();
  return a;
}

/// One end of the sum of two intervals; `unbounded` is the end of int64 on that side.
std::int64_t end_of_sum(std::int64_t a, std::int64_t b, std::int64_t unbounded) {
  if (a == unbounded || b == unbounded) return unbounded;
  const bool negative = a < 0;
  if (__builtin_add_overflow(a, b, &a)) return negative ? Limits::min() : Limits::max();
  return a;
}

Bounds bounds_of(const Term& term) {
  Bounds bounds{term.coefficient, term.coefficient};
  for (const AtomPtr& factor : term.factors) {
    const auto [low, high] = std::minmax(
        {saturated_product(bounds.low, factor->bounds.low), saturated_product(bounds.low, factor->bounds.high),
         saturated_product(bounds.high, factor->bounds.low), saturated_product(bounds.high, factor->bounds.high)});
    bounds = {low, high};
  }
  return bounds;
}

template <class T>
int order(T a, T b) {
  return a < b ? -1 : static_cast<int>(b < a);
}

/// Graded lexicographic order, which long division needs.
int compare_factors(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return order(b.factors.size(), a.factors.size());
  for (std::size_t i = 0; i < a.factors.size(); ++i) {
    if (const int result = compare(*a.factors[i], *b.factors[i])) return result;
  }
  return 0;
}

bool is_variable(const Atom& atom) { return atom.kind == Kind::symbol || atom.kind == Kind::index; }

bool atom_uses_index(const Atom& atom, int id) {
  if (is_variable(atom)) return atom.kind == Kind::index && atom.id == id;
  return atom.a.uses_index(id) || atom.b.uses_index(id);
}

/// Small numbers, which most sizes are, come from a table. Their pointers own nothing, so a copy counts nothing.
std::shared_ptr<const std::vector<Term>> constant_terms(std::int64_t value) {
  constexpr std::int64_t kTabled = 1024;
  // Never freed: a thread may still run an engine while the process exits.
  static const auto* const table = [] {
    auto* rows = new std::vector<std::vector<Term>>();
    for (std::int64_t number = 1; number <= kTabled; ++number) rows->push_back({{number, {}}});
    return rows;
  }();
  if (value == 0) return nullptr;
  if (value < 0 || value > kTabled) return std::make_shared<const std::vector<Term>>(1, Term{value, {}});
  return {std::shared_ptr<void>(), &(*table)[value - 1]};
}

Expr as_expr(const AtomPtr& atom) { return Expr(std::vector<Term>{{1, {atom}}}); }

std::int64_t evaluate_atom(const Atom& atom, std::span<const std::int64_t> symbols,
                           std::span<const std::int64_t> indices) {
  if (atom.kind == Kind::symbol) return symbols[atom.id];
  if (atom.kind == Kind::index) return indices[atom.id];
  const std::int64_t a = atom.a.evaluate(symbols, indices);
  const std::int64_t b = atom.b.evaluate(symbols, indices);
  switch (atom.kind) {
    case Kind::floordiv: return floor_quotient(a, b);
    case Kind::min: return std::min(a, b);
    case Kind::max: return std::max(a, b);
    default: return a == 1 ? b : a;
  }
}

std::string atom_text(const Atom& atom, std::span<const std::string> names) {
  if (atom.kind == Kind::index) return format("i{}", atom.id);
  if (atom.kind == Kind::symbol) {
    return static_cast<std::size_t>(atom.id) < names.size() ? names[atom.id] : format("s{}", atom.id);
  }
  const char* name = atom.kind == Kind::floordiv ? "floordiv"
                     : atom.kind == Kind::min    ? "min"
                     : atom.kind == Kind::max    ? "max"
                                                 : "common";
  return format("{}({}, {})", name, to_string(atom.a, names), to_string(atom.b, names));
}

}  // namespace

int compare(const Atom& a, const Atom& b) {
  if (&a == &b) return 0;
  if (a.kind != b.kind) return order(a.kind, b.kind);
  if (a.id != b.id) return order(a.id, b.id);
  if (a.hash != b.hash) return order(a.hash, b.hash);
  const int first = compare(a.a, b.a);
  return first != 0 ? first : compare(a.b, b.b);
}

int compare(const Expr& a, const Expr& b) {
  if (a.terms().size() != b.terms().size()) return order(a.terms().size(), b.terms().size());
  for (std::size_t i = 0; i < a.terms().size(); ++i) {
    const Term& x = a.terms()[i];
    const Term& y = b.terms()[i];
    if (x.coefficient != y.coefficient) return order(x.coefficient, y.coefficient);
    if (const int result = compare_factors(x, y)) return result;
  }
  return 0;
}

Expr make_atom(Kind kind, int id, Expr a, Expr b, Bounds bounds) {
  constexpr std::int64_t kMostComplex = 1 << 16;
  if (bounds.low == bounds.high && bounds.low != Limits::max() && bounds.low != Limits::min()) return bounds.low;
  const std::uint64_t hash = mix(mix(mix(static_cast<std::uint64_t>(kind), id), a.hash()), b.hash());
  const std::int64_t complexity = kind == Kind::index ? 0 : a.complexity() + b.complexity();
  if (complexity > kMostComplex)
    fail("a symbolic size has over {} terms. Export the model with fixed sizes.", kMostComplex);
  return as_expr(std::make_shared<const Atom>(Atom{kind, id, std::move(a), std::move(b), bounds, hash, complexity}));
}

const std::vector<Term> Expr::kNoTerms;

Expr::Expr(std::int64_t value) : terms_(constant_terms(value)) {}

Expr::Expr(std::vector<Term> terms) {
  std::sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) { return compare_factors(a, b) < 0; });
  for (std::size_t i = 1; i < terms.size(); ++i) {
    if (compare_factors(terms[i - 1], terms[i]) == 0)
      terms[i].coefficient = checked_sum(std::exchange(terms[i - 1].coefficient, 0), terms[i].coefficient);
  }
  std::erase_if(terms, [](const Term& term) { return term.coefficient == 0; });
  if (terms.empty()) return;
  terms_ = terms[0].factors.empty() ? constant_terms(terms[0].coefficient)
                                    : std::make_shared<const std::vector<Term>>(std::move(terms));
}

Expr Expr::symbol(int id, Bounds bounds) { return make_atom(Kind::symbol, id, {}, {}, bounds); }

Expr Expr::index(int id, const Expr& extent) {
  if (extent == 1) return 0;
  // An index that may have no value at all stays a variable, so that what uses it is seen to be inside its loop.
  const std::int64_t most = std::max<std::int64_t>(extent.bounds().high, 2);
  return make_atom(Kind::index, id, extent, {}, {0, most == Limits::max() ? most : most - 1});
}

std::optional<std::int64_t> Expr::constant() const {
  if (terms().empty()) return 0;
  if (terms()[0].factors.empty()) return terms()[0].coefficient;
  return std::nullopt;
}

const Atom* Expr::variable() const {
  const bool single = terms().size() == 1 && terms()[0].coefficient == 1 && terms()[0].factors.size() == 1;
  return single && is_variable(*terms()[0].factors[0]) ? terms()[0].factors[0].get() : nullptr;
}

Bounds Expr::bounds() const {
  Bounds sum{0, 0};
  for (const Term& term : terms()) {
    const Bounds bounds = bounds_of(term);
    sum = {end_of_sum(sum.low, bounds.low, Limits::min()), end_of_sum(sum.high, bounds.high, Limits::max())};
  }
  return sum;
}

bool Expr::is_nonnegative() const {
  if (bounds().low >= 0) return true;
  // Intervals cannot see that i < n. Put each index at its worst end, and let the extents cancel.
  Expr worst;
  for (const Term& term : terms()) {
    const bool monotone = std::ranges::all_of(term.factors, [](const AtomPtr& f) { return f->bounds.low >= 0; });
    Expr value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      const bool movable = monotone && factor->kind == Kind::index;
      value = value * (!movable ? as_expr(factor) : term.coefficient < 0 ? factor->a - 1 : Expr(0));
    }
    worst = worst + value;
  }
  return worst.bounds().low >= 0;
}

std::uint64_t Expr::hash() const {
  std::uint64_t hash = 0;
  for (const Term& term : terms()) {
    hash = mix(hash, static_cast<std::uint64_t>(term.coefficient));
    for (const AtomPtr& factor : term.factors) hash = mix(hash, factor->hash);
  }
  return hash;
}

std::int64_t Expr::complexity() const {
  auto count = static_cast<std::int64_t>(terms().size());
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) count += factor->complexity;
  }
  return count;
}

void Expr::for_each_variable(const std::function<void(const Atom&)>& visit) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (is_variable(*factor)) {
        visit(*factor);
      } else {
        factor->a.for_each_variable(visit);
        factor->b.for_each_variable(visit);
      }
    }
  }
}

bool Expr::uses_index(int id) const {
  return std::ranges::any_of(terms(), [id](const Term& term) {
    return std::ranges::any_of(term.factors, [id](const AtomPtr& factor) { return atom_uses_index(*factor, id); });
  });
}

std::optional<Expr> Expr::stride_of(int index_id) const {
  std::vector<Term> stride;
  for (const Term& term : terms()) {
    Term rest{term.coefficient, {}};
    for (const AtomPtr& factor : term.factors) {
      if (!atom_uses_index(*factor, index_id)) {
        rest.factors.push_back(factor);
      } else if (factor->kind != Kind::index) {
        return std::nullopt;
      }
    }
    if (rest.factors.size() + 1 < term.factors.size()) return std::nullopt;
    if (rest.factors.size() < term.factors.size()) stride.push_back(std::move(rest));
  }
  return Expr(std::move(stride));
}

Expr Expr::substitute(const std::function<std::optional<Expr>(const Atom&)>& replacement) const {
  if (constant()) return *this;
  std::vector<Term> replaced_terms;
  for (const Term& term : terms()) {
    Expr value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      if (is_variable(*factor)) {
        const std::optional<Expr> replaced = replacement(*factor);
        value = value * (replaced ? *replaced : as_expr(factor));
      } else {
        value = value * apply(factor->kind, factor->a.substitute(replacement), factor->b.substitute(replacement));
      }
    }
    std::ranges::copy(value.terms(), std::back_inserter(replaced_terms));
  }
  return Expr(std::move(replaced_terms));
}

Expr Expr::with_index(int id, const Expr& value) const {
  if (!uses_index(id)) return *this;
  return substitute([&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == Kind::index && atom.id == id) return value;
    return std::nullopt;
  });
}

std::int64_t Expr::evaluate(std::span<const std::int64_t> symbols, std::span<const std::int64_t> indices) const {
  std::int64_t sum = 0;
  for (const Term& term : terms()) {
    std::int64_t value = term.coefficient;
    for (const AtomPtr& factor : term.factors) value = checked_product(value, evaluate_atom(*factor, symbols, indices));
    sum = checked_sum(sum, value);
  }
  return sum;
}

bool operator==(const Expr& a, const Expr& b) { return compare(a, b) == 0; }

Expr operator+(const Expr& a, const Expr& b) {
  if (a.terms().empty()) return b;
  if (b.terms().empty()) return a;
  std::vector<Term> terms = a.terms();
  terms.insert(terms.end(), b.terms().begin(), b.terms().end());
  return Expr(std::move(terms));
}

Expr operator-(const Expr& a) { return a * -1; }
Expr operator-(const Expr& a, const Expr& b) { return a + -b; }

Expr operator*(const Expr& a, const Expr& b) {
  constexpr std::size_t kMostTerms = 1 << 14;
  constexpr std::size_t kHighestDegree = 64;
  const std::optional<std::int64_t> left = a.constant();
  const std::optional<std::int64_t> right = b.constant();
  if (left && right) return checked_product(*left, *right);
  if (left == 1) return b;
  if (right == 1) return a;
  if (a.terms().size() * b.terms().size() > kMostTerms) overflow();
  std::vector<Term> terms;
  for (const Term& x : a.terms()) {
    for (const Term& y : b.terms()) {
      if (x.factors.size() + y.factors.size() > kHighestDegree) overflow();
      Term& term = terms.emplace_back(Term{checked_product(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors),
                         [](const AtomPtr& p, const AtomPtr& q) { return compare(*p, *q) < 0; });
    }
  }
  return Expr(std::move(terms));
}

std::string to_string(const Expr& expr, std::span<const std::string> names) {
  std::string text;
  for (const Term& term : expr.terms()) {
    std::string number = std::to_string(term.coefficient);
    if (term.coefficient < 0) {
      text += text.empty() ? "-" : " - ";
      number.erase(0, 1);
    } else if (!text.empty()) {
      text += " + ";
    }
    if (term.factors.empty() || number != "1") text += term.factors.empty() ? number : number + "*";
    text += join(term.factors, "*", [&](const AtomPtr& factor) { return atom_text(*factor, names); });
  }
  return text.empty() ? "0" : text;
}

Expr product(std::span<const Expr> sizes) {
  Expr result = 1;
  for (const Expr& size : sizes) result = result * size;
  return result;
}

std::vector<std::int64_t> evaluate(const Shape& shape, std::span<const std::int64_t> symbols) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(shape.size());
  for (const Expr& size : shape) sizes.push_back(size.evaluate(symbols));
  return sizes;
}

std::optional<std::vector<std::int64_t>> static_sizes(const Shape& shape) {
  if (!std::ranges::all_of(shape, [](const Expr& size) { return size.constant().has_value(); })) return std::nullopt;
  return evaluate(shape, {});
}

std::string to_string(const Shape& shape, std::span<const std::string> names) {
  return "[" + join(shape, ", ", [&](const Expr& size) { return to_string(size, names); }) + "]";
}

}  // namespace isobit
