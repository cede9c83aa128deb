// Reading and writing at the positions that tensors hold.
#include "ops/indexing.hpp"

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/layout.hpp"

namespace isobit::aten {
namespace {

/// x[indices], where an index that is None takes the whole axis.
struct Selection {
  Values indices;
  /// The indexed axes, and then the others.
  Ints order;
  Shape index_shape;
  /// Where the axes of the indices stand in the result: in place of adjacent indexed axes, and otherwise first.
  int position = 0;

  Selection(Value x, const std::vector<OptionalValue>& given) {
    Ints rest;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const bool indexed = axis < std::ssize(given) && given[axis];
      (indexed ? order : rest).push_back(axis);
      if (!indexed) continue;
      const Value index = indices.emplace_back(*given[axis]);
      if (!is_signed(index.dtype())) fail("a mask selects a number of elements that depends on data");
      check_indices(index, x.size(axis));
      index_shape = ir::Builder::common_shape(index_shape, index.shape());
    }
    if (indices.empty()) fail("it has no index");
    if (order.back() - order.front() + 1 == std::ssize(order)) position = static_cast<int>(order.front());
    order.insert(order.end(), rest.begin(), rest.end());
  }

  /// From the order of a gather's result, with `rank` axes, to PyTorch's.
  [[nodiscard]] Ints result_order(int rank) const {
    const auto count = static_cast<int>(index_shape.size());
    Ints axes = ops::axis_range(count, rank);
    const Ints index_axes = ops::axis_range(0, count);
    axes.insert(axes.begin() + position, index_axes.begin(), index_axes.end());
    return axes;
  }
};

/// But for x[indices], PyTorch takes no negative index.
Value indices_for(const Call& c, int position, std::int64_t axis) {
  check_indices(c.tensor(position), c.tensor().rank() == 0 ? 1 : c.tensor().size(axis), false);
  return c.tensor(position);
}

Value index(const Call& c) {
  const Selection selection(c.tensor(), c.optional_tensors(1));
  const Value rows = ops::gather(permute(c.tensor(), selection.order), selection.indices);
  return permute(rows, selection.result_order(rows.rank()));
}

Value index_put(const Call& c) {
  const std::vector<OptionalValue> given = c.optional_tensors(1);
  Value values = c.converted(2, c.dtype());
  const bool accumulates = c.flag("accumulate");
  if (given.size() == 1 && given[0] && given[0]->dtype() == DType::boolean && product(values.shape()) == 1) {
    const Value x = c.tensor();
    values = reshape(values, {});
    return select(with_trailing_axes(*given[0], x.rank() - given[0]->rank()), accumulates ? x + values : values, x);
  }
  const Selection selection(c.tensor(), given);
  const Value x = permute(c.tensor(), selection.order);
  const Shape shape = ops::joined(selection.index_shape, x.sizes(static_cast<int>(selection.indices.size()), x.rank()));
  const auto rank = static_cast<int>(shape.size());
  while (values.rank() > rank) values = squeeze(values, {0});
  values = broadcast(permute(with_rank(values, rank), ir::inverse_order(selection.result_order(rank))), shape);
  return permute(ops::scatter(x, selection.indices, values, accumulates ? Fn::add : Fn::cast),
                 ir::inverse_order(selection.order));
}

Value scatter(const Call& c, Fn combine) {
  const Value indices = indices_for(c, 2, c.integer(1));
  Value updates = c.converted(3, c.dtype());
  for (int axis = 0; axis < updates.rank(); ++axis) updates = narrow(updates, axis, 0, indices.size(axis));
  return put_along(c.tensor(), indices, broadcast(updates, indices.shape()), c.integer(1), combine);
}

Value scatter_reduce(const Call& c) {
  static const std::map<std::string_view, Fn> kReductions{
      {"sum", Fn::add}, {"prod", Fn::mul}, {"amax", Fn::max}, {"amin", Fn::min}};
  const auto found = kReductions.find(c.text("reduce"));
  if (found == kReductions.end() || !c.flag("include_self")) fail("it takes a mean, or has include_self=False");
  return scatter(c, found->second);
}

}  // namespace

void add_indexing(OperatorTable& table) {
  table.add("embedding", [](const Call& c) {
    c.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
    return take(c.tensor(0), indices_for(c, 1, 0), 0);
  });
  table.add("index_select", [](const Call& c) {
    return take(c.tensor(), reshape(indices_for(c, 2, c.integer(1)), {-1}), c.integer(1));
  });
  table.add("gather", [](const Call& c) {
    c.ignore({"sparse_grad"});
    return take_along(c.tensor(), indices_for(c, 2, c.integer(1)), c.integer(1));
  });
  table.add("index.Tensor _unsafe_index.Tensor", index);
  table.add("index_put _unsafe_index_put", index_put);
  table.add("scatter.src scatter.value", [](const Call& c) { return scatter(c, Fn::cast); });
  table.add("scatter_add", [](const Call& c) { return scatter(c, Fn::add); });
  table.add("scatter_reduce.two", scatter_reduce);
}

}  // namespace isobit::aten
