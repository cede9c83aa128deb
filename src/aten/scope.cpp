#include "aten/scope.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/layout.hpp"

namespace isobit::aten {
namespace {

using Kind = Term::Kind;

Value with_size(Value x, int axis, const Expr& size) {
  if (x.size(axis) == size) return x;
  x.builder().require_equal(x.size(axis), size, "a size differs from the one that PyTorch traced");
  return narrow(x, axis, 0, size);
}

}  // namespace

Value Scope::value(int tensor) const {
  const auto found = values_.find(tensor);
  invariant(found != values_.end(), "a tensor is used before it is defined");
  return found->second;
}

Expr Scope::size(const Term& term) const {
  if (term.kind == Kind::integer || term.kind == Kind::flag) return term.integer;
  if (term.kind == Kind::variable) {
    const auto found = variables_.find(term.integer);
    if (found == variables_.end()) fail("the size {} depends on data", program_.variables.at(term.integer).name);
    return found->second;
  }
  if (term.kind != Kind::formula) fail("an argument is not an integer");
  const Expr a = size(term.items.at(0));
  const Expr b = size(term.items.at(1));
  if (term.text == "+") return a + b;
  if (term.text == "*") return a * b;
  if (term.text == "min") return min(a, b);
  if (term.text == "max") return max(a, b);
  if (!b.is_nonnegative()) fail("a size is divided by a number that may be negative");
  invariant(term.text == "//" || term.text == "%", "a formula is unknown");
  return term.text == "//" ? floordiv(a, b) : mod(a, b);
}

Shape Scope::shape(const std::vector<Term>& terms) const {
  Shape sizes;
  for (const Term& term : terms) sizes.push_back(size(term));
  return sizes;
}

void Scope::declare_variables(const Term& term) {
  for (const Term& item : term.items) declare_variables(item);
  if (term.kind != Kind::variable || variables_.contains(term.integer)) return;
  const Variable& variable = program_.variables.at(term.integer);
  const auto limited = [](std::int64_t bound) { return std::clamp(bound, -kLargestSize, kLargestSize); };
  variables_[term.integer] = builder_.new_symbol(variable.name, {limited(variable.least), limited(variable.most)});
}

void Scope::define_input(int tensor, const std::string& name) {
  const Shape declared = shape(type(tensor).shape);
  Shape plain = declared;
  for (std::size_t axis = 0; axis < plain.size(); ++axis) {
    if (plain[axis].constant() || plain[axis].variable() != nullptr) continue;
    const Bounds bounds = plain[axis].bounds();
    plain[axis] = builder_.new_symbol(format("{}[{}]", name, axis),
                                      {std::max<std::int64_t>(bounds.low, 0), std::min(bounds.high, kLargestSize)});
  }
  // Seen with its formulas, the tensor is known to fit those that come from the same variables.
  Value x(builder_, builder_.input(name, type(tensor).dtype, plain));
  for (int axis = 0; axis < x.rank(); ++axis) x = with_size(x, axis, declared[axis]);
  values_.insert_or_assign(tensor, x);
}

void Scope::define(int tensor, Value value) {
  const Type& declared = type(tensor);
  if (value.dtype() != declared.dtype || value.rank() != std::ssize(declared.shape)) {
    fail("its result would be {} with {} axes, and PyTorch's is {} with {}", name_of(value.dtype()), value.rank(),
         name_of(declared.dtype), declared.shape.size());
  }
  for (int axis = 0; axis < value.rank(); ++axis) {
    const Term& size = declared.shape[axis];
    if (size.kind == Kind::integer) value = with_size(value, axis, size.integer);
    if (size.kind == Kind::variable) variables_.try_emplace(size.integer, value.size(axis));
  }
  values_.insert_or_assign(tensor, value);
}

}  // namespace isobit::aten
