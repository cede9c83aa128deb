#include "ops/ragged.hpp"

#include <algorithm>
#include <span>

#include "base/errors.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

using KnownSizes = std::vector<std::optional<Expr>>;

KnownSizes known_sizes(const Ragged& list) {
  KnownSizes sizes;
  for (int axis = 0; axis < std::ssize(list.varies); ++axis)
    sizes.push_back(list.varies[axis] ? std::nullopt : std::optional(list.shared.size(axis + 1)));
  return sizes;
}

KnownSizes agreed(KnownSizes a, const KnownSizes& b) {
  if (a.size() != b.size())
    fail("a sequence holds tensors of {} and of {} axes, which is not supported here.", a.size(), b.size());
  for (std::size_t axis = 0; axis < a.size(); ++axis) {
    if (a[axis] != b[axis]) a[axis].reset();
  }
  return a;
}

/// A scalar has no axis to move.
Value moved(Value x, int from, int to) { return from == to ? x : move_axis(x, from, to); }

Shape as_stored(Shape shape, int leading) {
  if (leading != 0) std::rotate(shape.begin(), shape.begin() + leading, shape.begin() + leading + 1);
  return shape;
}

Value flat(Value x) { return reshape(x, {product(x.shape())}); }

Value starts_of(Value lengths) { return cumulative(Fn::add, lengths, 0, true); }

/// The shape that all tensors must have, but for the axis `along`, on which their sizes are added.
Shape common_shape(const Ragged& list, std::optional<int> along) {
  Shape shape;
  for (const std::optional<Expr>& known : known_sizes(list)) {
    const Value sizes = pick(list.shapes, 1, std::ssize(shape));
    if (along == std::ssize(shape)) {
      shape.push_back(known ? *known * list.count() : to_size(sum(sizes, {0}), "the joined size"));
    } else if (known) {
      shape.push_back(*known);
    } else {
      const Expr total = to_size(sum(sizes, {0}), "the total size");
      const Expr largest = to_size(maximum(reduce(Fn::max, sizes, {0}), 0), "the largest size");
      sizes.builder().require_equal(total, largest * list.count(),
                                    "the tensors of a sequence differ in shape, on an axis that they must share");
      shape.push_back(largest);
    }
  }
  return shape;
}

}  // namespace

Ragged make_ragged(Value elements, Value shapes, const KnownSizes& sizes, int leading) {
  Shape shared{0};
  std::vector<bool> varies;
  for (const std::optional<Expr>& size : sizes) {
    shared.push_back(size.value_or(0));
    varies.push_back(!size);
  }
  return {elements, shapes, full(elements.builder(), DType::u8, shared, 0), varies, leading};
}

Ragged ragged_of(const Values& tensors, int leading) {
  if (tensors.empty()) reject("the sequence is empty");
  KnownSizes sizes(tensors[0].shape().begin(), tensors[0].shape().end());
  Values elements;
  Values shapes;
  for (const Value x : tensors) {
    sizes = agreed(sizes, {x.shape().begin(), x.shape().end()});
    elements.push_back(flat(moved(x, leading, 0)));
    shapes.push_back(size_vector(x.builder(), x.shape()));
  }
  return make_ragged(concat(elements, 0), stack(shapes, 0), sizes, leading);
}

Ragged ragged_of_slices(Value stacked, int leading) {
  const Shape each = stacked.sizes(1, stacked.rank());
  const Value shapes = broadcast(size_vector(stacked.builder(), each), {stacked.size(0), std::ssize(each)});
  return make_ragged(flat(moved(stacked, leading + 1, 1)), shapes, {each.begin(), each.end()}, leading);
}

Ragged split_ragged(Value x, int axis, Value lengths) {
  Builder& builder = x.builder();
  lengths = cast(lengths, DType::i64);
  builder.require_equal(to_size(sum(abs(lengths), {0}), "the total of the parts"), x.size(axis),
                        "the parts of a split do not add up to its axis");
  KnownSizes sizes(x.shape().begin(), x.shape().end());
  sizes[axis].reset();
  const Value shapes =
      select(equal(iota(builder, x.rank()), axis), unsqueeze(lengths, {1}), size_vector(builder, x.shape()));
  return make_ragged(flat(moved(x, axis, 0)), shapes, sizes, axis);
}

Ragged joined(const Ragged& front, const Ragged& back) {
  invariant(front.leading == back.leading, "two lists lie in different orders");
  const KnownSizes sizes = agreed(known_sizes(front), known_sizes(back));
  return make_ragged(concat({front.elements, back.elements}, 0), concat({front.shapes, back.shapes}, 0), sizes,
                     front.leading);
}

Value tensor_at(const Ragged& list, Value position) {
  position = reshape(position, {});
  const Value sizes = take(list.shapes, position, 0);
  Shape shape;
  for (const std::optional<Expr>& known : known_sizes(list))
    shape.push_back(known ? *known : to_size(pick(sizes, 0, std::ssize(shape)), "a size in a sequence"));
  const Value start = take(starts_of(reduce(Fn::mul, list.shapes, {1})), position, 0);
  const Value elements = narrow(list.elements, 0, to_size(start, "a place in a sequence"), product(shape));
  return moved(reshape(elements, as_stored(shape, list.leading)), 0, list.leading);
}

Value concat(const Ragged& list, std::int64_t axis) {
  const int along = axis_among(axis, static_cast<int>(list.varies.size()));
  const Shape stored = as_stored(common_shape(list, along), list.leading);
  if (along == list.leading) return moved(reshape(list.elements, stored), 0, along);

  // Each tensor is `outer` runs of rows, and the result takes one run of each in turn.
  Builder& builder = list.elements.builder();
  const int place = along < list.leading ? along + 1 : along;
  const Expr outer = product(std::span(stored).first(place));
  const Expr& total = stored[place];
  const Value lengths = pick(list.shapes, 1, along);
  const Value starts = starts_of(lengths);
  const Value marks =
      scatter(full(builder, DType::i64, {total}, 0), {starts}, full(builder, DType::i64, {list.count()}, 1), Fn::add);
  const Value owner = cumulative(Fn::add, marks, 0) - 1;
  const Value rows =
      take(starts, owner, 0) * (outer - 1) + iota(builder, outer, 1) * take(lengths, owner, 0) + iota(builder, total);
  const Value table = reshape(list.elements, {outer * total, product(std::span(stored).subspan(place + 1))});
  return moved(reshape(take(table, rows, 0), stored), 0, list.leading);
}

Value stack(const Ragged& list) {
  const Shape stored = as_stored(common_shape(list, std::nullopt), list.leading);
  return moved(reshape(list.elements, joined({list.count()}, stored)), 1, list.leading + 1);
}

}  // namespace isobit::ops
