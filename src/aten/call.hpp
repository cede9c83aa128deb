// One step, as the translation of its operator sees it. Whatever is missing or of the wrong kind throws Error.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <variant>

#include "aten/scope.hpp"

namespace isobit::aten {

class Call {
 public:
  /// An argument's position, or its name.
  using Key = std::variant<int, std::string_view>;

  Call(Scope& scope, const Step& step) : scope_(scope), step_(step), read_(step.arguments.size()) {}

  [[nodiscard]] ir::Builder& builder() const { return scope_.builder(); }
  [[nodiscard]] std::string_view op() const { return step_.op; }
  [[nodiscard]] bool uses_result(std::size_t position) const;
  /// The type and the shape of the first result that is used.
  [[nodiscard]] DType dtype() const { return result().dtype; }
  [[nodiscard]] Shape shape() const { return scope_.shape(result().shape); }
  [[nodiscard]] std::optional<std::int64_t> fixed_size(int axis) const;

  /// False if this overload has no such argument, or it is None.
  [[nodiscard]] bool has(Key key) const;
  [[nodiscard]] bool is_tensor(Key key) const { return term(key).kind == Term::Kind::tensor; }
  [[nodiscard]] Value tensor(Key key = 0) const { return tensor_of(term(key)); }
  [[nodiscard]] OptionalValue optional_tensor(Key key) const;
  [[nodiscard]] Values tensors(Key key) const;
  [[nodiscard]] std::vector<OptionalValue> optional_tensors(Key key) const;

  /// A tensor or a number, converted to `dtype`.
  [[nodiscard]] Value converted(Key key, DType dtype) const;
  /// The same for arithmetic with a result of `dtype`, where a number or a scalar beside 16 bits stays in float32.
  [[nodiscard]] Value operand(Key key, DType dtype) const;
  /// The type to which PyTorch promotes two tensors or numbers.
  [[nodiscard]] DType common_type(Key a, Key b) const;
  /// The argument, if it is a number that does not vary.
  [[nodiscard]] std::optional<double> literal(Key key) const;

  [[nodiscard]] bool flag(Key key) const { return has(key) && integer(key) != 0; }
  [[nodiscard]] std::int64_t integer(Key key) const;
  [[nodiscard]] double real(Key key, std::optional<double> otherwise = {}) const;
  [[nodiscard]] std::string_view text(Key key) const { return term(key).text; }
  [[nodiscard]] Expr size(Key key) const { return scope_.size(term(key)); }
  /// A single number counts as a list of one, and None as an empty list.
  [[nodiscard]] Shape sizes(Key key) const;
  [[nodiscard]] Ints integers(Key key) const;
  [[nodiscard]] std::vector<double> reals(Key key) const;

  /// Arguments that do not change the result here.
  void ignore(std::initializer_list<std::string_view> names) const;
  /// An option that is set and that nothing has read might change the result, so it is an error.
  void expect_options_read() const;

 private:
  [[nodiscard]] const Term& term(Key key) const;
  [[nodiscard]] Value tensor_of(const Term& term) const;
  [[nodiscard]] Value value_of(const Term& given, DType dtype) const;
  [[nodiscard]] const Type& result() const;

  Scope& scope_;
  const Step& step_;
  mutable std::vector<bool> read_;
};

}  // namespace isobit::aten
