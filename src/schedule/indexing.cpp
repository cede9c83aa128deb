#include "schedule/indexing.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.hpp"
#include "ir/broadcasting.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;

std::vector<Expr> part(const std::vector<Expr>& whole, std::size_t begin, std::size_t end) {
  return {whole.begin() + static_cast<std::ptrdiff_t>(begin), whole.begin() + static_cast<std::ptrdiff_t>(end)};
}

Ints reshaped_order(const Ints& order, const Shape& from, const Shape& to) {
  const Ints depth = ir::inverse_order(order);
  Ints keys(to.size(), -1);
  for (const ir::AxisRun& run : ir::matching_runs(from, to)) {
    std::int64_t innermost = -1;
    for (std::size_t axis = run.from_begin; axis < run.from_end; ++axis) {
      if (from[axis] != 1) innermost = std::max(innermost, depth[axis]);
    }
    for (std::size_t axis = run.to_begin; axis < run.to_end; ++axis) keys[axis] = innermost;
  }
  Ints result = row_major(static_cast<int>(to.size()));
  std::ranges::stable_sort(result, {}, [&](std::int64_t axis) { return keys[axis]; });
  return result;
}

/// The axes of the indices take the place of the outermost axis that they index, so a resized image keeps its layout.
Ints gathered_order(const Ints& order, const Node& gather) {
  const std::int64_t indexed = std::ssize(gather.inputs) - 1;
  const std::int64_t index_rank = gather.rank() - (std::ssize(order) - indexed);
  Ints result;
  bool placed = false;
  for (const std::int64_t axis : order) {
    if (axis >= indexed) {
      result.push_back(axis - indexed + index_rank);
    } else if (!std::exchange(placed, true)) {
      for (std::int64_t i = 0; i < index_rank; ++i) result.push_back(i);
    }
  }
  return result;
}

Ints interleaved_order(int rank, int axes) {
  Ints order = row_major(rank);
  std::rotate(order.end() - 1 - axes, order.end() - 1, order.end());
  return order;
}

}  // namespace

Index index_variables(const Shape& shape, int first) {
  Index index;
  for (const Expr& size : shape) index.push_back(Expr::index(first++, size));
  return index;
}

Expr flatten(const Index& index, const Shape& shape) {
  Expr flat;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) flat = flat * shape[axis] + index[axis];
  return flat;
}

Index unflatten(const Expr& flat, const Shape& shape) {
  Index index(shape.size());
  std::size_t outermost = 0;
  while (outermost < shape.size() && shape[outermost] == 1) ++outermost;
  Expr rest = flat;
  for (std::size_t axis = shape.size(); axis-- > outermost;) {
    const Expr above = axis == outermost ? Expr(0) : floordiv(rest, shape[axis]);
    index[axis] = rest - above * shape[axis];
    rest = above;
  }
  return index;
}

Index reshape_index(const Index& index, const Shape& from, const Shape& to) {
  Index result;
  for (const ir::AxisRun& run : ir::matching_runs(from, to)) {
    const Expr flat = flatten(part(index, run.from_begin, run.from_end), part(from, run.from_begin, run.from_end));
    for (Expr& position : unflatten(flat, part(to, run.to_begin, run.to_end))) result.push_back(std::move(position));
  }
  return result;
}

Index source_index(const Node& view, const Shape& source, const Index& index) {
  if (view.op == Op::reshape) return reshape_index(index, view.shape, source);
  Index result = index;
  if (view.op == Op::window) {
    const auto& window = view.as<ir::attr::Window>();
    const auto axis = result.begin() + window.axis;
    *axis = *axis * window.stride + *(axis + 1) * window.dilation;
    result.erase(axis + 1);
    return result;
  }
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    if (view.op == Op::permute) {
      result[view.as<ir::attr::Permute>().order[axis]] = index[axis];
    } else if (view.op == Op::slice) {
      result[axis] = view.exprs[axis] + index[axis] * view.as<ir::attr::Slice>().steps[axis];
    } else if (source[axis] != view.shape[axis]) {
      // A symbolic size may turn out to be 1 or the whole, and the factor is then 0 or 1.
      result[axis] = index[axis] * min(max(source[axis] - 1, 0), 1);
    }
  }
  return result;
}

Expr Layout::offset_of(const Index& index) const {
  Expr offset = start;
  for (std::size_t axis = 0; axis < index.size(); ++axis) offset = offset + index[axis] * strides[axis];
  return offset;
}

Layout dense_layout(const Shape& shape, const Ints& order, std::int64_t alignment) {
  Layout layout{.strides = Shape(shape.size()), .elements = 1};
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    layout.strides[*axis] = layout.elements;
    layout.elements =
        layout.elements * (axis == order.rbegin() ? ceildiv(shape[*axis], alignment) * alignment : shape[*axis]);
  }
  return layout;
}

Ints row_major(int rank) {
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

bool is_multiple(const Expr& value, std::int64_t factor) {
  return std::ranges::all_of(value.terms(), [&](const Expr::Term& term) { return term.coefficient % factor == 0; });
}

template <class Nodes>
typename Layouts<Nodes>::Preference Layouts<Nodes>::prefer(const Node& node) const {
  Preference best{row_major(node.rank()), node.op == Op::input ? 0 : -1};
  if (node.inputs.empty()) return best;
  const Preference& first = preferences_[node.inputs[0]];
  switch (node.op) {
    case Op::reshape: return {reshaped_order(first.order, nodes_[node.inputs[0]].shape, node.shape), first.strength};
    case Op::permute: {
      const Ints destination = ir::inverse_order(node.as<ir::attr::Permute>().order);
      for (std::size_t i = 0; i < first.order.size(); ++i) best.order[i] = destination[first.order[i]];
      return {best.order, first.strength};
    }
    case Op::window: {
      const std::int64_t split = node.as<ir::attr::Window>().axis;
      best.order = {split + 1};
      for (const std::int64_t axis : first.order) best.order.push_back(axis > split ? axis + 1 : axis);
      return {best.order, first.strength};
    }
    case Op::broadcast: return {first.order, std::min(first.strength, 0)};
    case Op::slice:
    case Op::pad:
    case Op::reduce: return first;
    case Op::map:
    case Op::concat:
      for (const Id input : node.inputs) {
        if (preferences_[input].strength > best.strength) best = preferences_[input];
      }
      return best;
    case Op::gather:
      if (first.strength >= 0) best.order = gathered_order(first.order, node);
      [[fallthrough]];
    default:
      // Steps on constants do not count. Folding removes them after the operands of products have relied on the
      // layouts.
      for (const Id input : node.inputs) {
        if (const int strength = preferences_[input].strength; strength >= 0)
          best.strength = std::max(best.strength, strength + 1);
      }
      return best;
  }
}

template <class Nodes>
Layout Layouts<Nodes>::of(Id id) {
  while (std::ssize(preferences_) <= id) {
    const Node& next = nodes_[static_cast<Id>(preferences_.size())];
    Preference preference = prefer(next);
    if (next.op == Op::scan) preference.order = interleaved_order(next.rank(), interleaved_axes(next.inputs[0]));
    preferences_.push_back(std::move(preference));
  }
  const Node& node = nodes_[id];
  return dense_layout(node.shape, preferences_[id].order,
                      node.op == Op::copy ? node.as<ir::attr::Copy>().row_alignment : 1);
}

template <class Nodes>
Expr Layouts<Nodes>::offset_in_base(Id id, Index index) {
  for (; ir::is_view(nodes_[id].op); id = nodes_[id].inputs[0])
    index = source_index(nodes_[id], nodes_[nodes_[id].inputs[0]].shape, index);
  return of(id).offset_of(index);
}

template <class Nodes>
int Layouts<Nodes>::interleaved_axes(Id id) {
  const Shape shape = nodes_[id].shape;
  const Index index = index_variables(shape);
  const Expr offset = offset_in_base(id, index);
  for (int axes = 0; axes < std::ssize(shape); ++axes) {
    if (offset == dense_layout(shape, interleaved_order(nodes_[id].rank(), axes)).offset_of(index)) return axes;
  }
  return 0;
}

template class Layouts<ir::Graph>;
template class Layouts<ir::Builder>;

}  // namespace isobit::schedule
