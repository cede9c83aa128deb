#include "ops/sizes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "base/text.hpp"

namespace isobit::ops {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;

constexpr std::int64_t kMostElements = 64;
constexpr int kDeepest = 64;
constexpr std::int64_t kMostComplex = 256;
constexpr std::int64_t kExactInFloat32 = std::int64_t{1} << 24;

/// Exporters scale sizes in floats and round the result. Such a float is a fraction; an integer has a denominator of 1.
struct Number {
  Expr numerator;
  std::int64_t denominator = 1;

  /// Whether a float holds it exactly. One that it does not may only be rounded to an integer.
  [[nodiscard]] bool is_exact() const { return std::has_single_bit(static_cast<std::uint64_t>(denominator)); }
};

using Numbers = std::vector<Number>;

Expr truncated_quotient(const Expr& a, const Expr& b) {
  return a.is_nonnegative() ? floordiv(a, b) : floordiv(max(a, 0), b) - floordiv(max(-a, 0), b);
}

Expr is_nonzero(const Expr& value) { return is_positive(value) + is_positive(-value); }

std::optional<Number> integer_function(Fn fn, const Expr& a, const Expr& b, bool on_bools) {
  switch (fn) {
    case Fn::div:
    case Fn::rem: {
      // floordiv leaves a divisor of 0 open, but sizes are divided by sizes only to be multiplied back.
      if (!b.is_nonnegative() || b == 0) return std::nullopt;
      const Expr quotient = truncated_quotient(a, b);
      return Number{fn == Fn::div ? quotient : a - b * quotient};
    }
    case Fn::min: return Number{min(a, b)};
    case Fn::max: return Number{max(a, b)};
    case Fn::equal: return Number{1 - is_nonzero(a - b)};
    case Fn::less: return Number{is_positive(b - a)};
    case Fn::less_equal: return Number{1 - is_positive(a - b)};
    default: break;
  }
  if (on_bools && fn == Fn::bit_and) return Number{min(a, b)};
  if (on_bools && fn == Fn::bit_or) return Number{max(a, b)};
  if (on_bools && fn == Fn::bit_xor) return Number{is_nonzero(a - b)};
  return std::nullopt;
}

std::optional<Number> unary_function(Fn fn, const Number& x, DType result) {
  switch (fn) {
    case Fn::cast:
      if (result == DType::boolean) return Number{is_nonzero(x.numerator)};
      return is_float(result) ? x : Number{truncated_quotient(x.numerator, x.denominator)};
    case Fn::floor: return Number{floordiv(x.numerator, x.denominator)};
    case Fn::ceil: return Number{ceildiv(x.numerator, x.denominator)};
    case Fn::trunc: return Number{truncated_quotient(x.numerator, x.denominator)};
    case Fn::neg: return Number{-x.numerator, x.denominator};
    case Fn::abs: return Number{max(x.numerator, -x.numerator), x.denominator};
    default: return std::nullopt;
  }
}

std::optional<Number> binary_function(Fn fn, const Number& a, const Number& b, DType operands) {
  if (!a.is_exact() || !b.is_exact()) return std::nullopt;
  const std::int64_t both = a.denominator * b.denominator;
  if (fn == Fn::add) return Number{a.numerator * b.denominator + b.numerator * a.denominator, both};
  if (fn == Fn::sub) return Number{a.numerator * b.denominator - b.numerator * a.denominator, both};
  if (fn == Fn::mul) return Number{a.numerator * b.numerator, both};
  if (is_float(operands) && (fn == Fn::div || fn == Fn::rem)) {
    const std::int64_t divisor = b.numerator.constant().value_or(0);
    if (fn == Fn::rem || divisor <= 0) return std::nullopt;
    return Number{a.numerator * b.denominator, a.denominator * divisor};
  }
  if (both != 1) return std::nullopt;
  return integer_function(fn, a.numerator, b.numerator, operands == DType::boolean);
}

/// Whether a tensor of `dtype` holds the number without wrapping or rounding it.
bool fits(const Number& number, DType dtype) {
  const Expr& value = number.numerator;
  const Bounds bounds = value.bounds();
  if (is_half(dtype) || value.complexity() > kMostComplex || number.denominator > kExactInFloat32) return false;
  if (!value.constant() && size_of(dtype) >= 4) return !is_unsigned(dtype) || value.is_nonnegative();
  if (is_float(dtype)) return bounds.low > -kExactInFloat32 && bounds.high < kExactInFloat32;
  if (dtype == DType::boolean) return !value.constant() || (bounds.low >= 0 && bounds.high <= 1);
  if (size_of(dtype) == 8) return is_signed(dtype) || bounds.low >= 0;
  const std::int64_t count = std::int64_t{1} << (8 * size_of(dtype));
  const std::int64_t lowest = is_signed(dtype) ? -count / 2 : 0;
  return bounds.low >= lowest && bounds.high < lowest + count;
}

std::optional<Numbers> numbers_of(const Tensor& tensor) {
  Numbers numbers;
  for (std::int64_t i = 0; i < tensor.elements(); ++i) {
    if (!is_float(tensor.dtype)) {
      numbers.push_back({integer_at(tensor, i)});
      continue;
    }
    constexpr std::int64_t kFinest = 64;
    const double scaled = real_at(tensor, i) * kFinest;
    if (scaled != std::floor(scaled) || std::fabs(scaled) >= kExactInFloat32) return std::nullopt;
    const std::int64_t shared = std::gcd(static_cast<std::int64_t>(scaled), kFinest);
    numbers.push_back({static_cast<std::int64_t>(scaled) / shared, kFinest / shared});
  }
  return numbers;
}

/// The shape of a small tensor of fixed size.
std::optional<Ints> small_shape(const Node& node) {
  std::optional<Ints> shape = static_sizes(node.shape);
  std::int64_t count = 1;
  for (const std::int64_t size : shape.value_or(Ints{})) {
    count *= std::min(size, kMostElements + 1);
    if (size > kMostElements || count > kMostElements) return std::nullopt;
  }
  return shape;
}

Ints coordinates(std::int64_t index, const Ints& shape) {
  Ints position(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) position[axis] = index % shape[axis];
  return position;
}

std::int64_t element_count(const Ints& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

struct Table {
  Ints shape;
  Numbers numbers;

  [[nodiscard]] const Number& at(const Ints& position) const {
    std::int64_t index = 0;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) index = index * shape[axis] + position[axis];
    return numbers.at(index);
  }
};

using Tables = std::vector<const Table*>;

std::optional<Number> gathered(const Tables& in, const Ints& position) {
  const Table& data = *in[0];
  if (data.numbers.empty()) return std::nullopt;
  Ints source;
  for (std::size_t i = 1; i < in.size(); ++i) {
    const std::optional<std::int64_t> index = in[i]->at(position).numerator.constant();
    if (!index) return std::nullopt;
    const std::int64_t size = data.shape[i - 1];
    source.push_back(std::clamp<std::int64_t>(*index < 0 ? *index + size : *index, 0, size - 1));
  }
  source.insert(source.end(), position.begin() + std::ssize(in[1]->shape), position.end());
  return data.at(source);
}

std::optional<Number> reduced(const Node& node, const Table& x, const Ints& position) {
  std::optional<Number> total;
  for (std::int64_t i = 0; i < std::ssize(x.numbers); ++i) {
    Ints target = coordinates(i, x.shape);
    for (const std::int64_t axis : node.as<ir::attr::Reduce>().axes) target[axis] = 0;
    if (target != position) continue;
    total = total ? binary_function(node.fn, *total, x.numbers[i], node.dtype) : x.numbers[i];
    if (!total || !fits(*total, node.dtype)) return std::nullopt;
  }
  if (!total && (node.fn == Fn::add || node.fn == Fn::mul)) return Number{node.fn == Fn::mul ? 1 : 0};
  return total;
}

std::optional<Number> mapped(const Node& node, const Tables& in, std::int64_t index, DType operands) {
  const Number& a = in[0]->numbers[index];
  if (in.size() == 1) return unary_function(node.fn, a, node.dtype);
  const Number& b = in[1]->numbers[index];
  if (in.size() == 2) return binary_function(node.fn, a, b, operands);
  const Number& c = in[2]->numbers[index];
  if (node.fn != Fn::select || b.denominator * c.denominator != 1) return std::nullopt;
  return Number{a.numerator * b.numerator + (1 - a.numerator) * c.numerator};
}

/// A copy marks the edge of an inlined body.
enum class Copies : std::uint8_t { opaque, transparent };

class Folder {
 public:
  Folder(Builder& builder, const ConstantEvaluator& evaluate, Copies copies)
      : builder_(builder), evaluate_(evaluate), copies_(copies) {}

  /// Null if the tensor is not known.
  const Table* table(Id id, int depth = 0) {
    if (const auto found = tables_.find(id); found != tables_.end()) return &found->second;
    const Node& node = builder_[id];
    const std::optional<Ints> shape = small_shape(node);
    if (!shape || depth > kDeepest) return nullptr;
    std::optional<Numbers> numbers = fold(node, *shape, depth);
    const auto all_fit = [&] {
      return numbers && std::ranges::all_of(*numbers, [&](const Number& n) { return fits(n, node.dtype); });
    };
    if (!all_fit() && evaluate_) {
      if (const std::optional<Tensor> tensor = evaluate_({builder_, id})) numbers = numbers_of(*tensor);
    }
    return numbers && all_fit() ? &(tables_[id] = {*shape, std::move(*numbers)}) : nullptr;
  }

 private:
  std::optional<Numbers> fold(const Node& node, const Ints& shape, int depth) {
    if (element_count(shape) == 0) return Numbers{};
    if (node.op == Op::constant) return numbers_of(node.data);
    if (node.op == Op::input || ir::reads_memory(node.op) || ir::is_composite(node.op)) return std::nullopt;
    if (node.op == Op::copy && copies_ == Copies::opaque) return std::nullopt;
    Tables operands;
    for (const Id input : node.inputs) {
      if (operands.emplace_back(table(input, depth + 1)) == nullptr) return std::nullopt;
    }
    Numbers numbers;
    try {
      for (std::int64_t index = 0; index < element_count(shape); ++index) {
        const std::optional<Number> number = element(node, operands, index, coordinates(index, shape));
        if (!number) return std::nullopt;
        numbers.push_back(*number);
      }
    } catch (const Error&) {
      return std::nullopt;  // Sizes do not wrap as tensors do: leave the overflow to the run.
    }
    return numbers;
  }

  [[nodiscard]] std::optional<Number> element(const Node& node, const Tables& in, std::int64_t index,
                                              Ints position) const {
    switch (node.op) {
      case Op::sizes: return Number{node.exprs[index]};
      case Op::iota: return Number{index};
      case Op::map: return mapped(node, in, index, builder_.dtype(node.inputs.back()));
      case Op::copy:
      case Op::reshape: return in[0]->numbers[index];
      case Op::permute: {
        Ints source(position.size());
        for (std::size_t axis = 0; axis < position.size(); ++axis)
          source[node.as<ir::attr::Permute>().order[axis]] = position[axis];
        return in[0]->at(source);
      }
      case Op::broadcast:
        for (std::size_t axis = 0; axis < position.size(); ++axis) position[axis] %= in[0]->shape[axis];
        return in[0]->at(position);
      case Op::slice: {
        const std::optional<Ints> starts = static_sizes(node.exprs);
        if (!starts) return std::nullopt;
        for (std::size_t axis = 0; axis < position.size(); ++axis)
          position[axis] = (*starts)[axis] + position[axis] * node.as<ir::attr::Slice>().steps[axis];
        return in[0]->at(position);
      }
      case Op::concat:
        for (const Table* part : in) {
          if (position[node.as<ir::attr::Concat>().axis] < part->shape[node.as<ir::attr::Concat>().axis])
            return part->at(position);
          position[node.as<ir::attr::Concat>().axis] -= part->shape[node.as<ir::attr::Concat>().axis];
        }
        return std::nullopt;
      case Op::gather: return gathered(in, position);
      case Op::reduce: return reduced(node, *in[0], position);
      default: return std::nullopt;
    }
  }

  Builder& builder_;
  const ConstantEvaluator& evaluate_;
  Copies copies_;
  std::map<Id, Table> tables_;
};

std::optional<Shape> folded_integers(Value x, const ConstantEvaluator& evaluate, Copies copies) {
  if (is_float(x.dtype())) return std::nullopt;
  Folder folder(x.builder(), evaluate, copies);
  const Table* table = folder.table(x.id());
  if (table == nullptr) return std::nullopt;
  Shape elements;
  for (const Number& number : table->numbers) elements.push_back(number.numerator);
  return elements;
}

}  // namespace

Expr is_positive(const Expr& value) {
  if ((value - 1).is_nonnegative()) return 1;
  return min(max(value, 0), 1);
}

std::optional<Shape> known_integers(Value x, const ConstantEvaluator& evaluate) {
  if (is_float(x.dtype())) return std::nullopt;
  if (std::optional<Shape> folded = folded_integers(x, evaluate, Copies::transparent)) return folded;
  const std::optional<Tensor> tensor = evaluate ? evaluate(x) : std::nullopt;
  if (!tensor) return std::nullopt;
  Shape elements;
  for (std::int64_t i = 0; i < tensor->elements(); ++i) elements.emplace_back(integer_at(*tensor, i));
  return elements;
}

Value fold_sizes(Value x) {
  const std::optional<Ints> shape = small_shape(x.node());
  if (!shape || x.node().op == Op::constant) return x;
  const std::optional<Shape> elements = folded_integers(x, {}, Copies::opaque);
  if (!elements) return x;
  const std::optional<Ints> fixed = static_sizes(*elements);
  if (!fixed) return cast(x.sibling(x.builder().sizes(*elements, *shape)), x.dtype());
  const Tensor tensor = Tensor::allocate(x.dtype(), *shape);
  for (std::int64_t i = 0; i < tensor.elements(); ++i) set_integer(tensor, i, (*fixed)[i]);
  return x.sibling(x.builder().constant(tensor));
}

Expr to_size(Value x, const std::string& name, Bounds bounds) {
  const Value scalar = cast(x.sibling(x.builder().reshape(x.id(), {})), DType::i64);
  if (const std::optional<Shape> known = known_integers(scalar)) return known->front();
  return x.builder().measure(scalar.id(), name, bounds);
}

}  // namespace isobit::ops
