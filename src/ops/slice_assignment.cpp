#include "ops/slice_assignment.hpp"

#include <algorithm>

#include "ops/layout.hpp"

namespace isobit::ops {
namespace {

using ir::Node;
using ir::Op;

Shape without_ones(Shape shape) {
  std::erase(shape, Expr(1));
  return shape;
}

/// An element of a constant, if the elements that `position` can reach are evenly spaced along each axis.
std::optional<Expr> constant_element(const Tensor& tensor, const Shape& position) {
  struct Axis {
    std::int64_t size, stride, step;
  };
  if (tensor.elements() == 0) return std::nullopt;
  Ints strides(position.size(), 1);
  for (std::size_t axis = position.size(); axis > 1; --axis)
    strides[axis - 2] = strides[axis - 1] * tensor.shape[axis - 1];
  std::int64_t first = 0;
  for (std::size_t axis = 0; axis < position.size(); ++axis)
    first += position[axis].constant().value_or(0) * strides[axis];
  if (first < 0 || first >= tensor.elements()) return std::nullopt;
  const auto at = [&](std::int64_t offset) {
    return std::clamp(integer_at(tensor, first + offset), -kLargestSize, kLargestSize);
  };

  Expr element = at(0);
  std::vector<Axis> free;
  std::int64_t count = 1;
  for (std::size_t axis = 0; axis < position.size(); ++axis) {
    if (position[axis].constant() || tensor.shape[axis] == 1) continue;
    const std::int64_t step = at(strides[axis]) - at(0);
    if (step < -1 || step > 1) return std::nullopt;
    free.push_back({tensor.shape[axis], strides[axis], step});
    element = element + position[axis] * step;
    count *= tensor.shape[axis];
  }
  for (std::int64_t i = 0; i < count; ++i) {
    std::int64_t offset = 0, expected = at(0), rest = i;
    for (const Axis& axis : free) {
      offset += rest % axis.size * axis.stride;
      expected += rest % axis.size * axis.step;
      rest /= axis.size;
    }
    if (integer_at(tensor, first + offset) != expected) return std::nullopt;
  }
  return element;
}

/// Finds an element of an int64 tensor as a formula of its position.
class ElementFinder {
 public:
  std::optional<Expr> element(Value x, Shape position) {
    const Node& node = x.node();
    if (--steps_left_ < 0 || x.dtype() != DType::i64) return std::nullopt;
    if (node.op == Op::constant) return constant_element(node.data, position);
    if (node.op == Op::iota) return position[0];
    if (node.op == Op::sizes && node.exprs.size() == 1) return node.exprs[0];
    if (node.is(Fn::add)) {
      const std::optional<Expr> a = element(x.sibling(node.inputs[0]), position);
      const std::optional<Expr> b = element(x.sibling(node.inputs[1]), position);
      return a && b ? std::optional(*a + *b) : std::nullopt;
    }
    if (node.op == Op::concat) {
      Expr& along = position[node.as<ir::attr::Concat>().axis];
      for (const ir::Id id : node.inputs) {
        const Value part = x.sibling(id);
        if (along.is_nonnegative() && (part.size(node.as<ir::attr::Concat>().axis) - 1 - along).is_nonnegative())
          return element(part, position);
        along = along - part.size(node.as<ir::attr::Concat>().axis);
      }
    }
    return ir::is_view(node.op) ? through_view(x, position) : std::nullopt;
  }

 private:
  std::optional<Expr> through_view(Value x, const Shape& position) {
    const Node& node = x.node();
    const Value source = x.sibling(node.inputs[0]);
    if (node.op == Op::window || (node.op == Op::reshape && without_ones(x.shape()) != without_ones(source.shape())))
      return std::nullopt;
    Shape inner(source.rank());
    for (int axis = 0, next = 0; axis < x.rank(); ++axis) {
      if (node.op == Op::permute) inner[node.as<ir::attr::Permute>().order[axis]] = position[axis];
      if (node.op == Op::slice)
        inner[axis] = node.exprs[axis] + position[axis] * node.as<ir::attr::Slice>().steps[axis];
      if (node.op == Op::broadcast && source.size(axis) != 1) {
        if (source.size(axis) != x.size(axis)) return std::nullopt;
        inner[axis] = position[axis];
      }
      if (node.op == Op::reshape && x.size(axis) != 1) {
        while (source.size(next) == 1) ++next;
        inner[next++] = position[axis];
      }
    }
    return element(source, inner);
  }

  int steps_left_ = 256;
};

}  // namespace

OptionalValue as_slice_assignment(Value data, const Values& indices, Value updates) {
  const int box_axes = updates.rank() - (data.rank() - static_cast<int>(indices.size()));
  Shape position;
  for (int axis = 0; axis < box_axes; ++axis)
    position.push_back(updates.size(axis) == 1 ? 0 : Expr::index(axis, updates.size(axis)));

  // Each index is a start, plus the position along the next axis of the updates if it varies at all.
  Shape starts(data.rank());
  Shape sizes = data.shape();
  int next = 0;
  const auto skip_single_positions = [&] {
    while (next < box_axes && position[next] == 0) ++next;
  };
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    const std::optional<Expr> index = ElementFinder().element(indices[axis], position);
    if (!index) return std::nullopt;
    skip_single_positions();
    const bool varies = next < box_axes && index->uses_index(next);
    starts[axis] = varies ? *index - position[next] : *index;
    sizes[axis] = varies ? updates.size(next++) : 1;
    const bool fixed = std::ranges::none_of(
        axis_range(0, box_axes), [&](std::int64_t id) { return starts[axis].uses_index(static_cast<int>(id)); });
    if (!fixed || !starts[axis].is_nonnegative() || starts[axis].bounds().high >= kLargestSize) return std::nullopt;
  }
  skip_single_positions();
  if (next < box_axes) return std::nullopt;

  Shape after;
  OptionalValue inside;
  for (int axis = 0; axis < data.rank(); ++axis) {
    after.push_back(data.size(axis) - starts[axis] - sizes[axis]);
    const auto restrict_to = [&](Value condition) { inside = inside ? *inside & condition : condition; };
    if (starts[axis] != 0) restrict_to(less_equal(starts[axis], positions(data, axis)));
    if (after[axis] != 0) restrict_to(less(positions(data, axis), starts[axis] + sizes[axis]));
  }
  const Value placed = pad(reshape(updates, sizes), starts, after, 0);
  return inside ? select(*inside, placed, data) : placed;
}

}  // namespace isobit::ops
