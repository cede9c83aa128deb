#include "ops/indexing.hpp"

#include <limits>

#include "base/errors.hpp"
#include "ops/elementwise.hpp"
#include "ops/index_out_of_range.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"
#include "ops/slice_assignment.hpp"

namespace isobit::ops {
namespace {

std::vector<ir::Id> index_ids(const Values& indices) {
  std::vector<ir::Id> ids;
  for (const Value index : indices) {
    if (!is_integer(index.dtype())) reject("indices are {}, not integers", name_of(index.dtype()));
    ids.push_back(cast(index, DType::i64).id());
  }
  return ids;
}

Values indices_along(Value data, Value indices, std::int64_t axis) {
  indices.expect_rank(data.rank(), data.rank());
  const int chosen = data.axis(axis);
  Values all;
  for (int i = 0; i < data.rank(); ++i) all.push_back(i == chosen ? indices : positions(indices, i));
  return all;
}

Values indices_at(Value coordinates, std::int64_t batch_axes) {
  const int rank = coordinates.axis(-1);
  Values all;
  for (int axis = 0; axis < in_range(batch_axes, 0, rank, "the number of batch axes"); ++axis) {
    all.push_back(
        broadcast(iota(coordinates.builder(), coordinates.size(axis), rank - 1 - axis), coordinates.sizes(0, rank)));
  }
  const std::int64_t count = in_range(coordinates.fixed_size(-1), 0, ir::kHighestRank, "the number of coordinates");
  for (std::int64_t i = 0; i < count; ++i) all.push_back(pick(coordinates, -1, i));
  return all;
}

/// A vector along one axis of x.
Value along(Value vector, Value x, std::int64_t axis) {
  vector.expect_rank(1, 1);
  return with_trailing_axes(cast(vector, DType::i64), x.rank() - 1 - x.axis(axis));
}

}  // namespace

void check_indices(Value indices, const Expr& size, bool from_end) {
  Builder& builder = indices.builder();
  if (!builder.checks_indices()) return;
  const Expr least = from_end ? -size : 0;
  const auto require = [&](const Expr& nonnegative, const std::string& which) {
    const std::string message =
        format("{} is out of range for an axis of size {}", which, to_string(size, builder.symbols()));
    if (nonnegative.bounds().high < 0) throw IndexOutOfRange(message);
    builder.require_nonnegative(nonnegative, message);
  };
  // A run that fails shows the symbols of the requirement, so this has both the index and the size.
  const auto room = [&](const Expr& index, const Expr& end) {
    const Expr bounded = max(min(index, kLargestSize + 1), -kLargestSize - 1);
    return min(bounded - least, end - 1 - bounded);
  };
  if (const std::optional<Shape> known = known_integers(indices)) {
    for (const Expr& index : *known) require(room(index, size), "the index " + to_string(index, builder.symbols()));
    return;
  }
  require(max(size - 1, -product(indices.shape())), "any index");
  const Value all = cast(reshape(indices, {-1}), DType::i64);
  const Value wrong = select(less(all, least) | less_equal(size, all), all, 0);
  const Value highest = reduce(Fn::max, wrong, {0});
  const Value worst = select(less(0, highest), highest, minimum(reduce(Fn::min, wrong, {0}), 0));
  using Limits = std::numeric_limits<std::int64_t>;
  // `worst` is 0 if no index is wrong, even on an empty axis.
  require(room(to_size(worst, "index", {Limits::min(), Limits::max()}), max(size, 1)), "the index");
}

void check_coordinates(Value data, Value coordinates, std::int64_t batch_axes) {
  if (!data.builder().checks_indices()) return;
  const Values all = indices_at(coordinates, batch_axes);
  for (std::int64_t axis = batch_axes; axis < std::ssize(all); ++axis) check_indices(all[axis], data.size(axis));
}

Value gather(Value data, const Values& indices) {
  return data.sibling(data.builder().gather(data.id(), index_ids(indices)));
}

Value scatter(Value data, const Values& indices, Value updates, Fn combine) {
  const Value result = data.sibling(data.builder().scatter(data.id(), index_ids(indices), updates.id(), combine));
  if (combine != Fn::cast) return result;
  Values checked_indices;
  for (std::size_t i = 0; i < indices.size(); ++i) checked_indices.push_back(data.sibling(result.node().inputs[2 + i]));
  return as_slice_assignment(data, checked_indices, updates).value_or(result);
}

Value take(Value data, Value indices, std::int64_t axis) {
  const int at = data.axis(axis);
  const Expr& size = data.size(at);
  // A view, whether or not the size is fixed: patterns and the rules of precision see through views.
  if (const std::optional<Shape> known =
          size != 0 && product(indices.shape()) == 1 ? known_integers(indices) : std::nullopt) {
    const Expr index = max(min(known->front(), kLargestSize), -kLargestSize);
    const Expr start = max(min(index + size * is_positive(-index), size - 1), 0);
    return reshape_axes(narrow(data, at, start, 1), at, at + 1, indices.shape());
  }
  const Value rows = gather(move_axis(data, at, 0), {indices});
  Ints order = axis_range(indices.rank(), rows.rank());
  const Ints index_axes = axis_range(0, indices.rank());
  order.insert(order.begin() + at, index_axes.begin(), index_axes.end());
  return permute(rows, order);
}

Value take_along(Value data, Value indices, std::int64_t axis) {
  return gather(data, indices_along(data, indices, axis));
}

Value put_along(Value data, Value indices, Value updates, std::int64_t axis, Fn combine) {
  // Indices that are expanded over whole inner axes move runs of elements.
  indices.expect_rank(data.rank(), data.rank());
  int indexed = data.rank();
  while (indexed > data.axis(axis) + 1 && indices.node().op == ir::Op::broadcast &&
         indices.size(indexed - 1) == data.size(indexed - 1) && updates.shape() == indices.shape() &&
         indices.sibling(indices.node().inputs[0]).size(indexed - 1) == 1)
    --indexed;
  if (indexed < data.rank()) {
    const Value source = indices.sibling(indices.node().inputs[0]);
    indices = broadcast(reshape(source, source.sizes(0, indexed)), indices.sizes(0, indexed));
  }
  Values all;
  for (int i = 0; i < indexed; ++i) all.push_back(i == data.axis(axis) ? indices : positions(indices, i));
  return scatter(data, all, updates, combine);
}

Value take_at(Value data, Value coordinates, std::int64_t batch_axes) {
  const Values indices = indices_at(coordinates, batch_axes);
  if (indices.empty()) return broadcast(data, joined(coordinates.sizes(0, coordinates.rank() - 1), data.shape()));
  return gather(data, indices);
}

Value put_at(Value data, Value coordinates, Value updates, Fn combine) {
  const Values indices = indices_at(coordinates, 0);
  if (!indices.empty()) return scatter(data, indices, updates, combine);
  const Value whole = full(data.builder(), DType::i64, coordinates.sizes(0, coordinates.rank() - 1), 0);
  return squeeze(scatter(unsqueeze(data, {0}), {whole}, updates, combine), {0});
}

Value put_mean(Value data, Value updates, const Put& put) {
  Builder& builder = data.builder();
  const KeepFloat32 inside(builder);
  const DType wide = compute_type(data.dtype());
  const Value total = put(cast(data, wide), cast(updates, wide), Fn::add);
  const Value count = cast(
      put(full(builder, DType::i64, data.shape(), 1), full(builder, DType::i64, updates.shape(), 1), Fn::add), wide);
  return cast((is_float(wide) ? total : total - floor_mod(total, count)) / count, data.dtype());
}

Value one_hot(Value indices, const Expr& depth, std::int64_t axis) {
  const Value index = unsqueeze(cast(indices, DType::i64), {axis});
  return equal(select(less(index, 0), index + depth, index),
               iota(indices.builder(), depth, index.rank() - 1 - index.axis(axis)));
}

Value reverse_prefixes(Value x, Value lengths, std::int64_t batch_axis, std::int64_t time_axis) {
  const Value length = along(lengths, x, batch_axis);
  const Value time = positions(x, time_axis);
  return take_along(x, broadcast(select(less(time, length), length - 1 - time, time), x.shape()), time_axis);
}

Value write_cache(Value cache, Value update, const OptionalValue& starts, std::int64_t axis, bool circular) {
  Value source = positions(cache, axis);
  if (starts) source = source - along(*starts, cache, 0);
  if (circular) source = floor_mod(source, cache.size(axis));
  const Value written = less_equal(0, source) & less(source, update.size(axis));
  return select(written, take_along(update, broadcast(source, cache.shape()), axis), cache);
}

}  // namespace isobit::ops
