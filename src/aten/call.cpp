#include "aten/call.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ops/elementwise.hpp"

namespace isobit::aten {
namespace {

using Kind = Term::Kind;

int category_of(DType dtype) { return dtype == DType::boolean ? 0 : is_integer(dtype) ? 1 : 2; }

DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (category_of(a) != category_of(b)) return category_of(a) > category_of(b) ? a : b;
  if (is_half(a) && is_half(b)) return DType::f32;
  if (size_of(a) == size_of(b)) return DType::i16;  // int8 and uint8
  return size_of(a) > size_of(b) ? a : b;
}

}  // namespace

const Term& Call::term(Key key) const {
  static const Term kNone;
  const auto* name = std::get_if<std::string_view>(&key);
  const std::size_t position =
      name == nullptr ? std::get<int>(key)
                      : std::ranges::find(step_.arguments, *name, &Argument::name) - step_.arguments.begin();
  if (position >= step_.arguments.size()) return kNone;
  read_[position] = true;
  return step_.arguments[position].value;
}

bool Call::uses_result(std::size_t position) const {
  return position < step_.results.size() && step_.results[position] != kUnused;
}

const Type& Call::result() const {
  const auto used = std::ranges::find_if(step_.results, [](int tensor) { return tensor != kUnused; });
  if (used == step_.results.end()) fail("it has no result");
  return scope_.type(*used);
}

std::optional<std::int64_t> Call::fixed_size(int axis) const {
  const Term& size = result().shape.at(axis);
  return size.kind == Kind::integer ? std::optional(size.integer) : std::nullopt;
}

bool Call::has(Key key) const { return term(key).kind != Kind::none; }

Value Call::tensor_of(const Term& term) const {
  if (term.kind != Kind::tensor) fail("an argument is not a tensor");
  return scope_.value(static_cast<int>(term.integer));
}

OptionalValue Call::optional_tensor(Key key) const { return has(key) ? OptionalValue(tensor(key)) : std::nullopt; }

Values Call::tensors(Key key) const {
  Values values;
  for (const Term& item : term(key).items) values.push_back(tensor_of(item));
  return values;
}

std::vector<OptionalValue> Call::optional_tensors(Key key) const {
  std::vector<OptionalValue> values;
  for (const Term& item : term(key).items)
    values.push_back(item.kind == Kind::none ? std::nullopt : OptionalValue(tensor_of(item)));
  return values;
}

Value Call::value_of(const Term& given, DType dtype) const {
  if (given.kind == Kind::tensor || given.kind == Kind::number)
    return cast(scope_.value(static_cast<int>(given.integer)), dtype);
  if (given.kind != Kind::real_formula)
    return (given.kind == Kind::real ? ops::Operand(given.real) : ops::Operand(scope_.size(given)))
        .as(builder(), dtype);
  static const std::map<std::string_view, Fn> kOperations{
      {"+", Fn::add}, {"-", Fn::sub}, {"*", Fn::mul}, {"/", Fn::div}};
  const Value a = value_of(given.items.at(0), DType::f64);
  const Value b = value_of(given.items.at(1), DType::f64);
  return cast(given.text == "**" ? ops::power(a, b) : ops::map(kOperations.at(given.text), {a, b}), dtype);
}

Value Call::converted(Key key, DType dtype) const { return value_of(term(key), dtype); }

Value Call::operand(Key key, DType dtype) const {
  const bool is_scalar = !is_tensor(key) || (tensor(key).rank() == 0 && tensor(key).dtype() != dtype);
  return converted(key, is_half(dtype) && is_scalar ? DType::f32 : dtype);
}

DType Call::common_type(Key a, Key b) const {
  // Tensors with axes outrank scalars, and these outrank numbers, unless the lesser is of a higher category.
  const auto standing = [&](Key key) -> std::pair<int, DType> {
    if (is_tensor(key)) return {tensor(key).rank() == 0 ? 1 : 2, tensor(key).dtype()};
    const Kind kind = term(key).kind;
    const bool is_real = kind == Kind::real || kind == Kind::number || kind == Kind::real_formula;
    return {0, is_real ? DType::f32 : kind == Kind::flag ? DType::boolean : DType::i64};
  };
  const auto [low, high] = std::minmax({standing(a), standing(b)});
  const bool both_count = low.first == high.first || category_of(low.second) > category_of(high.second);
  return both_count ? promoted(low.second, high.second) : high.second;
}

std::optional<double> Call::literal(Key key) const {
  const Term& given = term(key);
  if (given.kind == Kind::real) return given.real;
  if (given.kind == Kind::integer || given.kind == Kind::flag) return static_cast<double>(given.integer);
  return std::nullopt;
}

std::int64_t Call::integer(Key key) const {
  if (const std::optional<std::int64_t> fixed = size(key).constant()) return *fixed;
  fail("an argument that must be fixed varies with the shapes");
}

double Call::real(Key key, std::optional<double> otherwise) const {
  if (const std::optional<double> number = has(key) ? literal(key) : otherwise) return *number;
  fail("an argument that must be a fixed number is not");
}

Shape Call::sizes(Key key) const {
  const Term& given = term(key);
  return given.kind == Kind::list || given.kind == Kind::none ? scope_.shape(given.items) : Shape{size(key)};
}

Ints Call::integers(Key key) const {
  if (const std::optional<Ints> fixed = static_sizes(sizes(key))) return *fixed;
  fail("a list that must be fixed varies with the shapes");
}

std::vector<double> Call::reals(Key key) const {
  std::vector<double> numbers;
  for (const Term& item : term(key).items) {
    if (item.kind != Kind::real && item.kind != Kind::integer) fail("a list that must be fixed varies with the shapes");
    numbers.push_back(item.kind == Kind::real ? item.real : static_cast<double>(item.integer));
  }
  return numbers;
}

void Call::ignore(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) static_cast<void>(term(name));
}

void Call::expect_options_read() const {
  // The result's type is checked, and where or in which order it lies is the caller's matter.
  ignore({"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking"});
  for (std::size_t i = 0; i < read_.size(); ++i) {
    if (step_.arguments[i].is_set && !read_[i]) fail("its argument {} is not supported", step_.arguments[i].name);
  }
}

}  // namespace isobit::aten
