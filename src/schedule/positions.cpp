#include "schedule/positions.hpp"

#include <algorithm>
#include <variant>

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

bool is_integral(DType dtype) { return dtype == DType::i64 || dtype == DType::boolean; }

bool uses_indices(const Expr& formula) {
  bool uses = false;
  formula.for_each_variable([&](const Atom& variable) { uses = uses || variable.kind == Atom::Kind::index; });
  return uses;
}

/// Computes one element at a symbolic position.
class Prover {
 public:
  explicit Prover(const Builder& b) : b_(b) {}

  std::optional<Expr> integer(Id id, const Index& index) {
    const Element found = element(id, index);
    return std::holds_alternative<Expr>(found) ? std::optional(std::get<Expr>(found)) : std::nullopt;
  }

 private:
  /// Nothing known, an integer or a bool, or a float. Floats are only chosen and compared, so none is rounded.
  using Element = std::variant<std::monostate, Expr, double>;

  /// Within this, arithmetic on a few formulas cannot overflow.
  static bool is_small(const Expr& formula) {
    constexpr std::int64_t kMostComplexity = 16;
    const Bounds bounds = formula.bounds();
    return formula.complexity() <= kMostComplexity && bounds.low >= -4 * kLargestSize &&
           bounds.high <= 4 * kLargestSize;
  }

  Element element(Id id, const Index& index) {
    const Node& node = b_[id];
    const bool is_tracked = is_integral(node.dtype) || (is_float(node.dtype) && !is_quantised(node.dtype));
    if (--budget_ < 0 || !is_tracked || !std::ranges::all_of(index, is_small)) return {};
    const Element found = compute(node, index);
    return std::holds_alternative<Expr>(found) && !is_small(std::get<Expr>(found)) ? Element{} : found;
  }

  Element compute(const Node& node, const Index& index) {
    if (ir::is_view(node.op)) return element(node.inputs[0], source_index(node, b_.shape(node.inputs[0]), index));
    switch (node.op) {
      case Op::iota: return index[0];
      case Op::sizes: return node.exprs.size() == 1 ? node.exprs[0] : Element{};
      case Op::constant: return of_constant(node, index);
      case Op::map: return of_map(node, index);
      case Op::concat: return of_concat(node, index);
      case Op::gather: return of_gather(node, index);
      case Op::scan: {
        // The index variables of the caller may be in use, but a constant holds none of these.
        const bool sums_zeros = node.fn == Fn::add && integer(node.inputs[0], index_variables(node.shape)) == Expr(0);
        return sums_zeros ? Expr(0) : Element{};
      }
      default: return {};
    }
  }

  static Element of_constant(const Node& node, const Index& index) {
    if (node.data.elements() == 1 && is_float(node.dtype)) return real_at(node.data, 0);
    if (node.data.elements() == 1) return Expr(integer_at(node.data, 0));
    if (node.dtype != DType::i64 || node.data.elements() == 0) return {};
    const std::span values(node.data.as<std::int64_t>(), node.data.elements());
    const auto jumps = [](std::int64_t before, std::int64_t after) { return before >= after || after - 1 != before; };
    if (!is_small(values[0]) || std::ranges::adjacent_find(values, jumps) != values.end()) return {};
    return flatten(index, node.shape) + values[0];
  }

  Element of_gather(const Node& node, const Index& index) {
    const auto rest = index.begin() + b_.rank(node.inputs[1]);
    Index source;
    for (const Id indices : std::span(node.inputs).subspan(1)) {
      const std::optional<Expr> position = integer(indices, {index.begin(), rest});
      if (!position || !is_inside(*position, b_.shape(node.inputs[0])[source.size()])) return {};
      source.push_back(*position);
    }
    source.insert(source.end(), rest, index.end());
    return element(node.inputs[0], source);
  }

  Element of_concat(const Node& node, const Index& index) {
    const std::int64_t axis = node.as<ir::attr::Concat>().axis;
    Index source = index;
    for (const Id part : node.inputs) {
      if (is_inside(source[axis], b_.shape(part)[axis])) return element(part, source);
      source[axis] = source[axis] - b_.shape(part)[axis];
    }
    // Or the formula of the last part holds for the others too, as where a difference is given a first element.
    const auto formula_of = [&](Id part) { return integer(part, index_variables(b_.shape(part))); };
    const std::optional<Expr> last = formula_of(node.inputs.back());
    const Expr& length = b_.shape(node.inputs.back())[axis];
    const std::optional<Expr> step = last ? last->stride_of(static_cast<int>(axis)) : std::nullopt;
    if (!last || !step || (*step != 0 && *step != 1) || !is_small(node.shape[axis])) return {};
    const Expr origin = last->with_index(static_cast<int>(axis), 0) - *step * (node.shape[axis] - length);
    if (uses_indices(origin)) return {};
    Expr start;
    for (const Id part : node.inputs) {
      const Expr& size = b_.shape(part)[axis];
      if (formula_of(part) != origin + *step * (start + Expr::index(static_cast<int>(axis), size))) return {};
      start = start + size;
    }
    return origin + *step * index[axis];
  }

  Element of_map(const Node& node, const Index& index) {
    const auto operand = [&](int position) { return element(node.inputs[position], index); };
    const auto is_like = [&](int position) { return b_.dtype(node.inputs[position]) == node.dtype; };
    if (node.fn == Fn::select) {
      const std::optional<Expr> condition = integer(node.inputs[0], index);
      const int chosen = condition == Expr(1) ? 1 : condition == Expr(0) ? 2 : 0;
      return chosen != 0 && (is_like(chosen) || node.dtype == DType::f32) ? operand(chosen) : Element{};
    }
    if (node.fn == Fn::cast) return converted(operand(0), b_.dtype(node.inputs[0]), node.dtype);
    if (!is_integral(node.dtype) || node.inputs.size() != 2) return {};
    const Element left = operand(0);
    const Element right = operand(1);
    const Expr* x = std::get_if<Expr>(&left);
    const Expr* y = std::get_if<Expr>(&right);
    if (node.dtype == DType::boolean && (node.fn == Fn::bit_and || node.fn == Fn::bit_or)) {
      const std::int64_t decisive = node.fn == Fn::bit_or ? 1 : 0;
      if ((x != nullptr && *x == decisive) || (y != nullptr && *y == decisive)) return Expr(decisive);
      return x != nullptr && y != nullptr ? *x : Element{};
    }
    if (std::holds_alternative<double>(left) && std::holds_alternative<double>(right)) {
      const double first = std::get<double>(left);
      const double second = std::get<double>(right);
      return compared(node.fn, first < second, first == second, first <= second);
    }
    if (x == nullptr || y == nullptr) return {};
    if (ir::yields_bool(node.fn)) return compared(node.fn, *y - *x);
    if (node.dtype != DType::i64) return {};
    return node.fn == Fn::add ? *x + *y : node.fn == Fn::sub ? *x - *y : Element{};
  }

  static Element converted(const Element& x, DType from, DType to) {
    if (const double* real = std::get_if<double>(&x)) {
      if (to == DType::boolean) return Expr(*real != 0 ? 1 : 0);
      return to == compute_type(from) ? x : Element{};
    }
    const Expr* formula = std::get_if<Expr>(&x);
    if (formula == nullptr || to == DType::i64) return x;
    if (*formula != 0 && *formula != 1) return {};
    return to == DType::boolean ? x : Element(*formula == 1 ? 1.0 : 0.0);
  }

  static Element compared(Fn fn, bool less, bool equal, bool less_equal) {
    if (!ir::is_among(fn, {Fn::less, Fn::equal, Fn::less_equal})) return {};
    return Expr((fn == Fn::less ? less : fn == Fn::equal ? equal : less_equal) ? 1 : 0);
  }

  /// `gap` is the second operand less the first.
  static Element compared(Fn fn, const Expr& gap) {
    if (gap == 0) return compared(fn, false, true, true);
    if ((gap - 1).is_nonnegative()) return compared(fn, true, false, true);
    if ((-gap - 1).is_nonnegative()) return compared(fn, false, false, false);
    if (fn == Fn::less_equal && gap.is_nonnegative()) return Expr(1);
    return fn == Fn::less && (-gap).is_nonnegative() ? Expr(0) : Element{};
  }

  const Builder& b_;
  int budget_ = 128;
};

/// `start`, plus the position along `axis` if there is one.
struct Count {
  Expr start;
  std::optional<int> axis{};
};

std::optional<Count> count_of(const Builder& b, Id id) {
  const Index index = index_variables(b.shape(id));
  const std::optional<Expr> formula = formula_at(b, id, index);
  if (!formula) return std::nullopt;
  if (!uses_indices(*formula)) return Count{*formula};
  for (int axis = 0; axis < std::ssize(index); ++axis) {
    if (const Expr start = *formula - index[axis]; !uses_indices(start)) return Count{start, axis};
  }
  return std::nullopt;
}

/// A lookup whose indices each count along an axis of their own, in order and within the data.
std::optional<Id> as_view(Builder& b, const Node& gather) {
  const Id data = gather.inputs[0];
  Shape starts(b.rank(data), 0);
  Shape sizes = b.shape(data);
  Shape unrepeated = gather.shape;
  std::fill_n(unrepeated.begin(), b.rank(gather.inputs[1]), 1);
  int latest = -1;
  for (std::size_t i = 0; i + 1 < gather.inputs.size(); ++i) {
    const std::optional<Count> count = count_of(b, gather.inputs[i + 1]);
    if (!count) return std::nullopt;
    const Expr size = count->axis ? gather.shape[*count->axis] : 1;
    if (!count->start.is_nonnegative() || !(sizes[i] - count->start - size).is_nonnegative()) return std::nullopt;
    starts[i] = count->start;
    sizes[i] = size;
    if (!count->axis) continue;
    if (*count->axis <= latest) return std::nullopt;
    latest = *count->axis;
    unrepeated[latest] = size;
  }
  return b.broadcast(b.reshape(b.slice(data, starts, sizes, Ints(sizes.size(), 1)), unrepeated), gather.shape);
}

/// `x and true`, or `x or false`.
std::optional<Id> without_neutral_operand(const Builder& b, const Node& node) {
  if (node.dtype != DType::boolean || (!node.is(Fn::bit_and) && !node.is(Fn::bit_or))) return std::nullopt;
  for (const int side : {0, 1}) {
    if (ir::uniform_value(b, node.inputs[side]) == (node.is(Fn::bit_and) ? 1 : 0)) return node.inputs[1 - side];
  }
  return std::nullopt;
}

/// Exporters join the indices of a lookup, and its reader slices them apart again.
std::optional<Id> joined_part(const Builder& b, const Node& slice) {
  if (slice.op != Op::slice || slice.dtype != DType::i64 || b[slice.inputs[0]].op != Op::concat) return std::nullopt;
  if (std::ranges::count(slice.as<ir::attr::Slice>().steps, 1) != slice.rank()) return std::nullopt;
  const Node& joined = b[slice.inputs[0]];
  const std::int64_t axis = joined.as<ir::attr::Concat>().axis;
  Shape starts(slice.rank(), 0);
  for (const Id part : joined.inputs) {
    if (slice.exprs == starts && slice.shape == b.shape(part) && b.dtype(part) == slice.dtype) return part;
    starts[axis] = starts[axis] + b.shape(part)[axis];
  }
  return std::nullopt;
}

}  // namespace

bool is_inside(const Expr& position, const Expr& size) {
  return position.is_nonnegative() && (size - 1 - position).is_nonnegative();
}

std::optional<Expr> formula_at(const Builder& b, Id id, const Index& index) { return Prover(b).integer(id, index); }

Id as_positions(Builder& b, Id x) {
  const std::optional<Count> count = is_integral(b.dtype(x)) ? count_of(b, x) : std::nullopt;
  if (!count) return x;
  const Shape& shape = b.shape(x);
  if (b.dtype(x) == DType::boolean) return b.broadcast(b.scalar(DType::boolean, count->start == 1 ? 1 : 0), shape);
  const Id start = b.sizes({count->start}, {});
  if (!count->axis) return b.broadcast(start, shape);
  Shape line(shape.size(), 1);
  line[*count->axis] = shape[*count->axis];
  const Id positions = b.reshape(b.iota(shape[*count->axis]), line);
  return b.broadcast(count->start == 0 ? positions : b.map(Fn::add, {positions, start}), shape);
}

ir::Graph simplify_positions(ir::Graph graph) {
  return ir::rewrite(std::move(graph), [](Builder& b, Node node, Id) {
    if (const std::optional<Id> rest = without_neutral_operand(b, node)) return *rest;
    if (const std::optional<Id> part = joined_part(b, node)) return *part;
    const Id id = b.add(std::move(node));
    const Op op = b[id].op;
    if (op != Op::map && op != Op::gather && op != Op::scan) return id;
    if (const Id simpler = as_positions(b, id); simpler != id) return simpler;
    return op == Op::gather ? as_view(b, b[id]).value_or(id) : id;
  });
}

}  // namespace isobit::schedule
