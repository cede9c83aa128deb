// What the tensors and variables of a program stand for in a graph under construction.
#pragma once

#include <map>

#include "aten/program.hpp"
#include "ops/value.hpp"

namespace isobit::aten {

using ir::Fn;
using ops::OptionalValue;
using ops::Value;
using ops::Values;

class Scope {
 public:
  explicit Scope(const Program& program) : program_(program) {}

  [[nodiscard]] ir::Builder& builder() { return builder_; }
  [[nodiscard]] const Type& type(int tensor) const { return program_.tensors.at(tensor); }
  [[nodiscard]] Value value(int tensor) const;
  [[nodiscard]] Expr size(const Term& term) const;
  [[nodiscard]] Shape shape(const std::vector<Term>& terms) const;

  /// Gives a symbol to each variable in `term` that has no value yet.
  void declare_variables(const Term& term);
  /// A new input. Every variable in its formulas must be declared.
  void define_input(int tensor, const std::string& name);
  /// Throws unless `value` has the tensor's type and its fixed sizes.
  void define(int tensor, Value value);

 private:
  const Program& program_;
  ir::Builder builder_;
  std::map<int, Value> values_;
  std::map<std::int64_t, Expr> variables_;
};

}  // namespace isobit::aten
