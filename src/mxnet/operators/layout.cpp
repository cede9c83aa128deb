// Operators that move or convert elements.
#include "ops/layout.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "mxnet/operators.hpp"

namespace isobit::mxnet {
namespace {

/// MXNet's codes: 0 copies a size, -1 infers one, -2 copies the rest, -3 joins two, and -4 splits one into the next
/// two.
Shape decode_shape(const Ints& codes, const Shape& from) {
  Shape shape;
  std::size_t axis = 0;
  const auto next_size = [&] {
    if (axis >= from.size()) reject("the shape {} refers to an axis that the input lacks", to_string(codes));
    return from[axis++];
  };
  for (std::size_t i = 0; i < codes.size(); ++i) {
    if (codes[i] == 0) {
      shape.push_back(next_size());
    } else if (codes[i] == -2) {
      while (axis < from.size()) shape.push_back(next_size());
    } else if (codes[i] == -3) {
      const Expr first = next_size();
      shape.push_back(first * next_size());
    } else if (codes[i] == -4) {
      if (i + 2 >= codes.size()) reject("-4 lacks its two sizes in the shape {}", to_string(codes));
      const Expr whole = next_size();
      const auto part = [&](std::int64_t own, std::int64_t other) {
        return own == -1 ? floordiv(whole, ops::positive(other, "a size")) : Expr(ops::positive(own, "a size"));
      };
      shape.insert(shape.end(), {part(codes[i + 1], codes[i + 2]), part(codes[i + 2], codes[i + 1])});
      i += 2;
    } else {
      shape.emplace_back(codes[i]);
      ++axis;
    }
  }
  return shape;
}

Value reshape(const Call& c) {
  // Early releases wrote these two even where `shape` decides.
  c.ignore({"target_shape", "keep_highest"});
  Ints codes = c.integers("shape");
  if (codes.empty()) c.refuse("shape");
  if (!c.flag("reverse")) return ops::reshape(c.input(), decode_shape(codes, c.input().shape()));
  std::ranges::reverse(codes);
  const Shape& from = c.input().shape();
  const Shape shape = decode_shape(codes, {from.rbegin(), from.rend()});
  return ops::reshape(c.input(), {shape.rbegin(), shape.rend()});
}

Value transpose(const Call& c) {
  Ints order = c.integers("axes");
  if (order.empty()) {
    order = ops::axis_range(0, c.input().rank());
    std::ranges::reverse(order);
  }
  return permute(c.input(), order);
}

Value swap_axes(const Call& c) {
  const Value x = c.input();
  Ints order = ops::axis_range(0, x.rank());
  std::swap(order[x.axis(c.integer("dim1", 0))], order[x.axis(c.integer("dim2", 0))]);
  return permute(x, order);
}

Value squeeze(const Call& c) {
  const Value x = c.input();
  Ints axes = c.integers("axis");
  if (!c.has("axis")) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (x.fixed_size(axis) == 1) axes.push_back(axis);
    }
  }
  const Value y = ops::squeeze(x, axes);
  return y.rank() == 0 ? ops::reshape(y, {1}) : y;
}

Value concat(const Call& c) {
  c.ignore({"num_args"});
  return ops::concat(c.inputs(), c.integer("dim", 1));
}

Values split(const Call& c) {
  constexpr std::int64_t kMostParts = 1 << 12;
  const Value x = c.input();
  const std::int64_t axis = c.integer("axis", 1);
  const std::int64_t count = ops::in_range(c.integer("num_outputs"), 1, kMostParts, "num_outputs");
  const Expr size = floordiv(x.size(axis), count);
  x.builder().require_equal(size * count, x.size(axis), "num_outputs does not divide the axis");
  Values parts = ops::split(x, axis, Shape(count, size));
  if (c.flag("squeeze_axis")) {
    for (Value& part : parts) part = ops::squeeze(part, {axis});
  }
  return parts;
}

Value slice(const Call& c) {
  const auto begins = c.optional_integers("begin");
  const auto ends = c.optional_integers("end");
  auto steps = c.optional_integers("step");
  if (begins.size() != ends.size()) reject("begin and end differ in length");
  steps.resize(begins.size());
  Value x = c.input();
  for (std::int64_t axis = 0; axis < std::ssize(begins); ++axis) {
    const std::int64_t step = steps[axis].value_or(1);
    x = ops::slice(x, axis, begins[axis].value_or(step > 0 ? 0 : -1),
                   ends[axis].value_or(step > 0 ? kLargestSize : -kLargestSize), step);
  }
  return x;
}

Value slice_axis(const Call& c) {
  return ops::slice(c.input(), c.integer("axis"), c.integer("begin"), c.integer("end", kLargestSize));
}

Value pad(const Call& c) {
  const Ints widths = c.integers("pad_width");
  if (std::ssize(widths) != 2 * c.input().rank()) reject("pad_width does not have two entries for each axis");
  Shape before;
  Shape after;
  for (std::size_t i = 0; i < widths.size(); ++i) (i % 2 == 0 ? before : after).emplace_back(widths[i]);
  const double fill = c.real("constant_value", 0);
  const auto border = c.choice<std::optional<ops::Border>>(
      "mode", {{"constant", std::nullopt}, {"edge", ops::Border::edge}, {"reflect", ops::Border::reflect}});
  return border ? pad_with_border(c.input(), before, after, *border) : ops::pad(c.input(), before, after, fill);
}

Value cast(const Call& c) { return ops::cast(c.input(), c.dtype("dtype", DType::f32)); }

}  // namespace

OperatorTable layout_operators() {
  return {
      {"Cast", {cast}},
      {"Concat", {concat}},
      {"Flatten", {[](const Call& c) { return reshape_axes(c.input(), 1, c.input().rank(), {-1}); }}},
      {"Pad", {pad}},
      {"Reshape", {reshape}},
      {"SliceChannel", {split}},
      {"SwapAxis", {swap_axes}},
      {"expand_dims", {[](const Call& c) { return unsqueeze(c.input(), {c.integer("axis")}); }}},
      {"slice", {slice}},
      {"slice_axis", {slice_axis}},
      {"squeeze", {squeeze}},
      {"transpose", {transpose}},
  };
}

}  // namespace isobit::mxnet
