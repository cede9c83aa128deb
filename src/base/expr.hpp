// Symbolic integers: the sizes of tensors, and the positions that kernels read and write.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace isobit {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

/// A closed interval. The ends of int64 stand for "unbounded".
struct Bounds {
  std::int64_t low, high;
};

/// No dimension is larger.
constexpr std::int64_t kLargestSize = std::int64_t{1} << 40;

/// A polynomial over atoms, kept in a normal form: expressions that compare equal have equal values, and most that
/// have equal values compare equal. There is no remainder: `a - b * floordiv(a, b)` lets a flat index that was split
/// into coordinates cancel back to itself. Arithmetic that overflows throws.
class Expr {
 public:
  struct Term {
    std::int64_t coefficient;
    std::vector<AtomPtr> factors;  // sorted; empty in the constant term
  };

  Expr() = default;
  Expr(std::int64_t value);  // NOLINT(google-explicit-constructor): integers are expressions
  explicit Expr(std::vector<Term> terms);

  /// A size that is fixed during a run.
  static Expr symbol(int id, Bounds bounds = {0, kLargestSize});
  /// A loop variable in [0, extent).
  static Expr index(int id, const Expr& extent);

  [[nodiscard]] const std::vector<Term>& terms() const { return terms_ ? *terms_ : kNoTerms; }
  [[nodiscard]] std::optional<std::int64_t> constant() const;
  /// The symbol or index that this expression is, or null.
  [[nodiscard]] const Atom* variable() const;
  [[nodiscard]] Bounds bounds() const;
  /// Slower, but it knows that a - c * floordiv(a, c) lies in [0, c).
  [[nodiscard]] Bounds tight_bounds() const;
  /// True only if the value is certainly not negative.
  [[nodiscard]] bool is_nonnegative() const;
  [[nodiscard]] std::uint64_t hash() const;
  /// The number of terms, nested ones included.
  [[nodiscard]] std::int64_t complexity() const;

  /// Calls `visit` on each symbol and index, nested ones included, but not on those in an index's extent.
  void for_each_variable(const std::function<void(const Atom&)>& visit) const;
  [[nodiscard]] bool uses_index(int id) const;
  /// `c` if this is `c * index + rest`, and neither `c` nor `rest` uses that index.
  [[nodiscard]] std::optional<Expr> stride_of(int index_id) const;

  /// Replaces the symbols and indices for which `replacement` returns a value, and simplifies again.
  [[nodiscard]] Expr substitute(const std::function<std::optional<Expr>(const Atom&)>& replacement) const;
  [[nodiscard]] Expr with_index(int id, const Expr& value) const;
  /// The spans give the values of symbols and of indices by id.
  [[nodiscard]] std::int64_t evaluate(std::span<const std::int64_t> symbols,
                                      std::span<const std::int64_t> indices = {}) const;

 private:
  static const std::vector<Term> kNoTerms;
  /// Highest degree first, with no zero coefficient; null for 0. Shared, since every pass copies every shape.
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  /// `common(a, b)` is the size that results from broadcasting: b if a is 1, and otherwise a.
  enum class Kind : std::uint8_t { symbol, index, floordiv, min, max, common };

  Kind kind;
  int id;     // of a symbol or an index
  Expr a, b;  // the operands; `a` is also an index's extent
  Bounds bounds;
  std::uint64_t hash;
  std::int64_t complexity;
};

bool operator==(const Expr& a, const Expr& b);
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);

/// Rounds down. The divisor must not be negative; where it is 0 the result is unspecified, but nothing traps.
Expr floordiv(const Expr& a, const Expr& b);
inline Expr ceildiv(const Expr& a, const Expr& b) { return floordiv(a + b - 1, b); }
inline Expr mod(const Expr& a, const Expr& b) { return a - b * floordiv(a, b); }
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
/// The size that results from broadcasting two sizes against each other.
Expr common(const Expr& a, const Expr& b);
/// Builds the operation that an atom of `kind` stands for.
Expr apply(Atom::Kind kind, const Expr& a, const Expr& b);

/// Symbols print as `names[id]`, or as s0, s1, … where there is none, and indices as i0, i1, …
std::string to_string(const Expr& expr, std::span<const std::string> names = {});

using Shape = std::vector<Expr>;

Expr product(std::span<const Expr> sizes);
inline Shape to_shape(std::span<const std::int64_t> sizes) { return {sizes.begin(), sizes.end()}; }
std::vector<std::int64_t> evaluate(const Shape& shape, std::span<const std::int64_t> symbols);
/// The sizes, if none is symbolic.
std::optional<std::vector<std::int64_t>> static_sizes(const Shape& shape);
std::string to_string(const Shape& shape, std::span<const std::string> names = {});

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

}  // namespace isobit
