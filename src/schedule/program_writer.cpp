#include "schedule/program_writer.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/text.hpp"
#include "schedule/operands.hpp"

namespace isobit::schedule {

using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;
using Kind = Instruction::Kind;

namespace {

/// A map of positions and small integers, as a position. That simplifies, and a GPU computes it in 32 bits.
std::optional<Expr> as_position(const Program& program, Fn fn, const std::vector<int>& operands) {
  constexpr std::int64_t kLargestLiteral = 1 << 24;
  constexpr std::int64_t kMostComplexity = 16;
  std::vector<Expr> values;
  for (const int operand : operands) {
    const Instruction& given = program[operand];
    if (given.dtype != DType::i64 || (given.kind != Kind::position && given.kind != Kind::literal)) return std::nullopt;
    const Expr value = given.kind == Kind::position ? given.offset : Expr(integer_at(given.value, 0));
    const std::int64_t limit = value.constant() ? kLargestLiteral : kLargestSize;
    if (value.bounds().low < -limit || value.bounds().high > limit || value.complexity() > kMostComplexity)
      return std::nullopt;
    values.push_back(value);
  }
  switch (fn) {
    case Fn::add: return values[0] + values[1];
    case Fn::sub: return values[0] - values[1];
    case Fn::neg: return -values[0];
    case Fn::abs: return max(values[0], -values[0]);
    case Fn::min: return min(values[0], values[1]);
    case Fn::max: return max(values[0], values[1]);
    default: return std::nullopt;
  }
}

/// Whether a tensor is a few steps from a quantised one, so that reading that again is cheaper than storing it.
bool is_dequantised(const ir::Graph& graph, const Node& node, int steps = 3) {
  if (node.op != Op::map || is_quantised(node.dtype) || ir::needs_floats(node.fn) || steps == 0) return false;
  bool has_codes = false;
  for (const Id input : node.inputs) {
    const Node& source = graph[ir::base_of(graph, input)];
    if (source.op == Op::constant) continue;
    if (!is_quantised(source.dtype) && !is_dequantised(graph, source, steps - 1)) return false;
    has_codes = true;
  }
  return has_codes;
}

}  // namespace

Tensor identity_of(Fn fn, DType dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Tensor value = Tensor::allocate(dtype, {});
  const double lowest = dtype == DType::boolean ? 0 : -kInfinity;
  set_real(value, 0, fn == Fn::add ? 0 : fn == Fn::mul ? 1 : fn == Fn::min ? kInfinity : lowest);
  return value;
}

ProgramWriter::ProgramWriter(const ir::Graph& graph, Layouts<ir::Graph>& layouts, const Fusion& fusion, int group,
                             Kernel& kernel, std::function<int(Id)> slot_of)
    : graph_(graph), layouts_(layouts), fusion_(fusion), group_(group), kernel_(kernel), slot_of_(std::move(slot_of)) {}

void ProgramWriter::write(const Store& store, int slot) {
  std::vector<int> operands{value_of(store.value, store.index, {})};
  if (store.rows >= 0) {
    const Shape& shape = graph_[store.owner].shape;
    const int row = value_of(store.rows, {store.index.begin(), store.index.end() - 1}, {});
    const int is_kept = map(Fn::less, DType::boolean, {row, position(shape[0])});
    // No row is negative, but in the stale temporaries on which a profile repeats kernels.
    const int kept =
        map(Fn::select, DType::i64, {is_kept, map(Fn::max, DType::i64, {row, position(-1)}), position(-1)});
    operands.push_back(map(Fn::fma, DType::i64, {kept, position(shape[1]), position(0)}));
  }
  append({.kind = Kind::store,
          .dtype = graph_[store.value].dtype,
          .operands = operands,
          .slot = slot,
          .offset = store.layout.offset_of(store.index),
          .guards = guards_at(store.index)});
}

void ProgramWriter::write_terms(Id id) {
  const int term = value_of(id, index_variables(kernel_.extents), {});
  append({.kind = Kind::reduce,
          .dtype = DType::f32,
          .fn = Fn::max,
          .operands = {term},
          .value = identity_of(Fn::max, DType::f32)});
}

ProgramWriter::Guards ProgramWriter::guards_at(const Index& index) const {
  const Group& group = fusion_.groups[group_];
  const auto varies_along_row = [&](const Expr& position) {
    return position.uses_index(static_cast<int>(group.extents.size()) - 1);
  };
  return std::ranges::any_of(index, varies_along_row) ? group.guards : Guards{};
}

int ProgramWriter::append(Instruction instruction) {
  kernel_.program.push_back(std::move(instruction));
  return static_cast<int>(kernel_.program.size()) - 1;
}

int ProgramWriter::literal(DType dtype, double value) {
  const Tensor scalar = Tensor::allocate(dtype, {});
  set_real(scalar, 0, value);
  return append({.kind = Kind::literal, .dtype = dtype, .value = scalar});
}

int ProgramWriter::position(const Expr& value) {
  return append({.kind = Kind::position, .dtype = DType::i64, .offset = value});
}

int ProgramWriter::map(Fn fn, DType dtype, std::vector<int> operands) {
  if (dtype == DType::i64) {
    if (const std::optional<Expr> value = as_position(kernel_.program, fn, operands)) return position(*value);
  }
  return append({.kind = Kind::map, .dtype = dtype, .fn = fn, .operands = std::move(operands)});
}

int ProgramWriter::choose(DType dtype, Guards conditions, const Guards& guards,
                          const std::function<int(const Guards&)>& inside, const std::function<int()>& outside) {
  if (std::ranges::any_of(conditions, [](const Expr& condition) { return condition.bounds().high < 0; }))
    return outside();
  std::erase_if(conditions, [](const Expr& condition) { return condition.is_nonnegative(); });
  Guards all = guards;
  all.insert(all.end(), conditions.begin(), conditions.end());
  const int first = inside(all);
  if (conditions.empty()) return first;
  const int second = outside();
  // A load already gives +0 where its guards fail.
  const Instruction& other = kernel_.program[second];
  const bool is_zero =
      other.kind == Kind::literal && std::all_of(other.value.as<char>(), other.value.as<char>() + other.value.bytes(),
                                                 [](char byte) { return byte == 0; });
  if (is_zero && kernel_.program[first].kind == Kind::load && kernel_.program[first].guards == all) return first;
  return append({.kind = Kind::choose, .dtype = dtype, .operands = {first, second}, .guards = std::move(conditions)});
}

int ProgramWriter::value_of(Id id, const Index& index, const Guards& guards) {
  const Node& node = graph_[id];
  const Placement& placement = fusion_.placements[id];
  // A reduction computes its members again where another place in the row is wanted.
  if (placement.group == group_ && (!kernel_.is<Reduction>() || index == placement.index)) return member(id);
  if (ir::is_view(node.op))
    return value_of(node.inputs[0], source_index(node, graph_[node.inputs[0]].shape, index), guards);
  const bool is_literal = placement.is_literal;
  const std::pair key{id, is_literal ? "" : to_string(index) + to_string(guards)};
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  if (is_literal) return known_[key] = append({.kind = Kind::literal, .dtype = node.dtype, .value = node.data});
  if (placement.group != group_ && (placement.stored || (placement.group >= 0 && !is_dequantised(graph_, node))))
    return known_[key] = load(id, layouts_.of(id).offset_of(index), guards);
  return known_[key] = compute(id, index, guards);
}

int ProgramWriter::member(Id id) {
  const Node& node = graph_[id];
  if (ir::is_view(node.op)) return member(node.inputs[0]);
  const std::pair key{id, std::string()};
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  const Index& index = fusion_.placements[id].index;
  return known_[key] = compute(id, index, guards_at(index));
}

int ProgramWriter::load(Id id, const Expr& offset, const Guards& guards, std::vector<int> extra_offset) {
  return append({.kind = Kind::load,
                 .dtype = graph_[id].dtype,
                 .operands = std::move(extra_offset),
                 .slot = slot_of_(id),
                 .offset = offset,
                 .guards = guards});
}

int ProgramWriter::compute(Id id, const Index& index, const Guards& guards) {
  const Node& node = graph_[id];
  if (node.origin >= 0) kernel_.origins.push_back(node.origin);
  switch (node.op) {
    case Op::iota: return position(index[0]);
    case Op::sizes: {
      const Expr flat = flatten(index, node.shape);
      int value = position(node.exprs.back());
      for (auto i = std::ssize(node.exprs) - 2; i >= 0; --i) {
        value = choose(
            DType::i64, {i - flat}, guards, [&](const Guards&) { return position(node.exprs[i]); },
            [&] { return value; });
      }
      return value;
    }
    case Op::map: {
      std::vector<int> operands;
      operands.reserve(node.inputs.size());
      for (const Id input : node.inputs) operands.push_back(value_of(input, index, guards));
      return map(node.fn, node.dtype, operands);
    }
    case Op::pad: return pad(node, index, guards);
    case Op::concat: return concat(node, index, guards);
    case Op::gather: return gather(node, index, guards);
    case Op::reduce: {
      if (!is_unrolled(graph_, node)) return reduction(node);
      const DType wide = compute_type(node.dtype);
      const int total = unrolled_reduction(node, index, 0, guards);
      return node.fn == Fn::add ? map(Fn::add, node.dtype, {total, literal(wide, 0)})
                                : map(Fn::cast, node.dtype, {total});
    }
    default: {
      invariant(ir::multiplies(node.op), "a kernel's program holds a node that is not a primitive");
      if (kernel_.is<Contraction>() && kernel_.as<Contraction>().order.summation == ir::Summation::exact &&
          node.dtype == DType::i32)
        return append({.kind = Kind::accumulator, .dtype = node.dtype});
      const int sum = kernel_.is<Pointwise>() ? unrolled_conv(node, index, guards)
                                              : append({.kind = Kind::accumulator, .dtype = DType::f32});
      return node.dtype == DType::f32 ? sum : map(Fn::cast, node.dtype, {sum});
    }
  }
}

int ProgramWriter::pad(const Node& node, const Index& index, const Guards& guards) {
  const Shape& inner = graph_[node.inputs[0]].shape;
  Index source = index;
  Guards inside;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    const Expr& before = node.exprs[axis];
    source[axis] = index[axis] - before;
    if (!(-before).is_nonnegative()) inside.push_back(source[axis]);
    if (!(before + inner[axis] - node.shape[axis]).is_nonnegative()) inside.push_back(inner[axis] - 1 - source[axis]);
  }
  return choose(
      node.dtype, inside, guards, [&](const Guards& all) { return value_of(node.inputs[0], source, all); },
      [&] { return value_of(node.inputs[1], {}, {}); });
}

/// Two rows of one tensor in memory, such as both directions' inputs of a recurrent layer, are one strided load.
std::optional<int> ProgramWriter::pair_of_rows(const Node& concat, Index index, const Guards& guards) {
  const std::int64_t axis = concat.as<ir::attr::Concat>().axis;
  const Id base = ir::base_of(graph_, concat.inputs[0]);
  const Placement& placement = fusion_.placements[base];
  const auto is_row = [&](Id part) { return graph_[part].shape[axis] == 1 && ir::base_of(graph_, part) == base; };
  const bool is_in_memory = placement.group >= 0 ? placement.group != group_ : placement.stored;
  if (concat.inputs.size() != 2 || !is_in_memory || !std::ranges::all_of(concat.inputs, is_row)) return std::nullopt;
  const Expr which = std::exchange(index[axis], 0);
  const Expr first = layouts_.offset_in_base(concat.inputs[0], index);
  const Expr distance = layouts_.offset_in_base(concat.inputs[1], index) - first;
  bool is_fixed = true;
  distance.for_each_variable([&](const Atom& variable) { is_fixed = is_fixed && variable.kind == Atom::Kind::symbol; });
  return is_fixed ? std::optional(load(base, first + which * distance, guards)) : std::nullopt;
}

int ProgramWriter::concat(const Node& node, const Index& index, const Guards& guards) {
  if (const std::optional<int> rows = pair_of_rows(node, index, guards)) return *rows;
  const std::int64_t axis = node.as<ir::attr::Concat>().axis;
  std::optional<int> value;
  Index source = index;
  Expr start;
  for (const Id part : node.inputs) {
    const Expr& size = graph_[part].shape[axis];
    if (size == 0) continue;
    source[axis] = index[axis] - start;
    Guards inside;
    if (start != 0) inside.push_back(source[axis]);
    start = start + size;
    if (start != node.shape[axis]) inside.push_back(size - 1 - source[axis]);
    value = choose(
        node.dtype, inside, guards, [&](const Guards& all) { return value_of(part, source, all); },
        [&] { return value ? *value : literal(node.dtype, 0); });
  }
  return value ? *value : literal(node.dtype, 0);
}

int ProgramWriter::gather(const Node& node, const Index& index, const Guards& guards) {
  const Id data = node.inputs[0];
  const std::size_t count = node.inputs.size() - 1;
  const auto rest = index.begin() + graph_[node.inputs[1]].rank();
  const Shape strides = leading_strides(graph_, layouts_, data, count).value_or(Shape{});
  invariant(strides.size() == count, "a gather's data is not strided");

  const auto integer = [&](Fn fn, std::vector<int> operands) { return map(fn, DType::i64, std::move(operands)); };
  const int zero = position(0);
  int offset = zero;
  Guards not_empty = guards;
  for (std::size_t axis = 0; axis < count; ++axis) {
    const Expr& size = graph_[data].shape[axis];
    if (!(size - 1).is_nonnegative()) not_empty.push_back(size - 1);
    const int given = value_of(node.inputs[axis + 1], {index.begin(), rest}, guards);
    const int wrapped = integer(
        Fn::select, {map(Fn::less, DType::boolean, {given, zero}), integer(Fn::add, {given, position(size)}), given});
    const int clamped = integer(Fn::max, {integer(Fn::min, {wrapped, position(size - 1)}), zero});
    offset = integer(Fn::fma, {clamped, position(strides[axis]), offset});
  }
  Index source(count, 0);
  source.insert(source.end(), rest, index.end());
  return load(ir::base_of(graph_, data), layouts_.offset_in_base(data, source), not_empty, {offset});
}

int ProgramWriter::reduction(const Node& node) {
  const Group& group = fusion_.groups[group_];
  const DType dtype = graph_[node.inputs[0]].dtype;
  const Tensor identity = identity_of(node.fn, dtype);
  const int term = choose(
      dtype, group.guards, {}, [&](const Guards& all) { return value_of(node.inputs[0], group.element, all); },
      [&] { return append({.kind = Kind::literal, .dtype = dtype, .value = identity}); });
  const int total = append(
      {.kind = Kind::reduce, .dtype = compute_type(dtype), .fn = node.fn, .operands = {term}, .value = identity});
  return node.dtype == compute_type(dtype) ? total : map(Fn::cast, node.dtype, {total});
}

int ProgramWriter::unrolled_reduction(const Node& node, Index index, std::size_t level, const Guards& guards) {
  const Ints& axes = node.as<ir::attr::Reduce>().axes;
  if (level == axes.size()) return value_of(node.inputs[0], index, guards);
  const std::int64_t axis = axes[level];
  std::vector<int> terms;
  for (std::int64_t i = 0; i < graph_[node.inputs[0]].shape[axis].bounds().high; ++i) {
    index[axis] = i;
    terms.push_back(unrolled_reduction(node, index, level + 1, guards));
  }
  for (std::size_t width = 1; width < terms.size(); width *= 2) {
    for (std::size_t i = 0; i + width < terms.size(); i += 2 * width)
      terms[i] = map(node.fn, compute_type(node.dtype), {terms[i], terms[i + width]});
  }
  return terms[0];
}

int ProgramWriter::unrolled_conv(const Node& node, const Index& index, const Guards& guards) {
  const ir::ConvGeometry geometry = ir::geometry_of(node);
  const Node& x = graph_[node.inputs[0]];
  const Shape& filter = graph_[node.inputs[1]].shape;
  const Shape taps(filter.begin() + 1, filter.end());
  const int zero = literal(DType::f32, 0);
  int sum = zero;
  for (std::int64_t flat = 0; flat < product(taps).bounds().high; ++flat) {
    Index tap = unflatten(flat, taps);
    Index source = index;
    source.back() = floordiv(index.back(), floordiv(filter[0], geometry.groups));
    Guards inside;
    for (std::size_t i = 0; i < geometry.strides.size(); ++i) {
      source[i + 1] = index[i + 1] * geometry.strides[i] + tap[i] * geometry.dilations[i] - geometry.padding[i];
      inside.insert(inside.end(), {source[i + 1], x.shape[i + 1] - 1 - source[i + 1]});
    }
    tap.insert(tap.begin(), index.back());
    const int pixel = choose(
        x.dtype, inside, guards, [&](const Guards& all) { return value_of(node.inputs[0], source, all); },
        [&] { return zero; });
    sum = map(Fn::fma, DType::f32, {pixel, value_of(node.inputs[1], tap, guards), sum});
  }
  return map(Fn::add, DType::f32, {sum, zero});
}

}  // namespace isobit::schedule
