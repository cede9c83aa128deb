// Constants, shapes and the operators that only move elements.
#include "ops/layout.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/axes.hpp"
#include "onnx/operators.hpp"
#include "ops/indexing.hpp"
#include "ops/sizes.hpp"

namespace isobit::onnx {
namespace {

constexpr Bounds kSigned{-kLargestSize, kLargestSize};

Value constant(const Call& c) {
  ir::Builder& builder = c.builder();
  if (c.has("value")) return c.tensor("value");
  if (c.has("sparse_value")) return c.tensor("sparse_value");
  if (c.has("value_int")) return {builder, builder.integer(DType::i64, c.integer("value_int"))};
  if (c.has("value_float")) return {builder, builder.scalar(DType::f32, c.real("value_float"))};
  if (c.has("value_ints")) return ops::size_vector(builder, to_shape(c.integers("value_ints")));
  if (!c.has("value_floats"))
    fail("it holds no numbers, and strings are out of scope. Use a file of this model that takes and gives numbers.");
  const std::vector<double> reals = c.reals("value_floats");
  const Tensor tensor = Tensor::allocate(DType::f32, {std::ssize(reals)});
  for (std::int64_t i = 0; i < std::ssize(reals); ++i) set_real(tensor, i, reals[i]);
  return {builder, builder.constant(tensor)};
}

Value constant_of_shape(const Call& c) {
  return broadcast(c.has("value") ? reshape(c.tensor("value"), {}) : ops::full(c.builder(), DType::f32, {}, 0),
                   c.sizes(0));
}

Value shape(const Call& c) {
  const int rank = c.input().rank();
  const auto clamped = [&](std::int64_t axis) {
    return static_cast<int>(std::clamp<std::int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const int first = clamped(c.integer("start", 0));
  return ops::size_vector(c.builder(), c.input().sizes(first, std::max(first, clamped(c.integer("end", rank)))));
}

Value reshape(const Call& c) {
  const Value x = c.input();
  const bool zero_copies = !c.flag("allowzero");
  if (std::optional<Shape> shape = known_elements(c.input(1))) {
    for (int axis = 0; zero_copies && axis < std::ssize(*shape); ++axis) {
      if ((*shape)[axis] == 0) (*shape)[axis] = x.size(axis);
    }
    return ops::reshape(x, *shape);
  }
  // The shape depends on data. What is not known of it may turn out to be 0 or -1.
  Shape shape = c.sizes(1, {-1, kLargestSize});
  Shape missing;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Expr& size = shape[axis];
    const bool measured = size.bounds().low == -1 || size == 0;
    missing.push_back(measured ? max(-size, 0) : 0);
    if (measured && zero_copies && axis < x.rank()) size = size + (1 - min(max(size, -size), 1)) * x.size(axis);
    if (measured) size = max(size, missing.back());
  }
  const Expr rest = floordiv(product(x.shape()), max(product(shape), 1));
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = max(shape[axis] - missing[axis], missing[axis] * rest);
  return ops::reshape(x, shape);
}

Value flatten(const Call& c) {
  const Value x = c.input();
  const std::int64_t axis = c.integer("axis", 1);
  const int first = axis == x.rank() ? x.rank() : x.axis(axis);
  return ops::reshape(x, {product(x.sizes(0, first)), product(x.sizes(first, x.rank()))});
}

Value squeeze(const Call& c) {
  const Value x = c.input();
  if (const Ints axes = c.integers("axes"); !axes.empty()) return ops::squeeze(x, axes);
  if (c.has_input(1) && product(c.input(1).shape()) != 0) return along_given_axes(c, 1, x.rank(), ops::squeeze);
  Ints axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr& size = x.size(axis);
    const Expr is_one = 1 - ops::is_positive(size - 1) - ops::is_positive(1 - size);
    if (c.scope().decide(is_one,
                         "whether a size is 1 decides the rank of a Squeeze without axes, and the other rank is "
                         "not supported here"))
      axes.push_back(axis);
  }
  return ops::squeeze(x, axes);
}

Value unsqueeze(const Call& c) {
  if (c.has("axes")) return ops::unsqueeze(c.input(), c.integers("axes"));
  const std::int64_t count =
      ops::in_range(ops::reshape(c.input(1), {-1}).fixed_size(0), 0, ir::kHighestRank, "the number of axes");
  return along_given_axes(c, 1, c.input().rank() + static_cast<int>(count), ops::unsqueeze);
}

Value transpose(const Call& c) {
  Ints reversed = ops::axis_range(0, c.input().rank());
  std::ranges::reverse(reversed);
  return permute(c.input(), c.integers("perm", reversed));
}

/// Whether only a run knows input 3, the axes of a Slice or a Pad. Its other lists then get an entry for every axis.
bool has_open_axes(const Call& c) {
  if (!c.has_input(3)) return false;
  const std::optional<Shape> known = known_elements(c.input(3));
  return !known || !static_sizes(*known);
}

Value for_every_axis(const Call& c, Value entries, std::int64_t otherwise) {
  const Value all = ops::full(c.builder(), DType::i64, {c.input().rank()}, otherwise);
  return ops::scatter(all, {cast(c.input(3), DType::i64)}, cast(entries, DType::i64));
}

Value slice(const Call& c) {
  const std::optional<Ints> given_steps = c.integers_from("steps", 4);
  const bool is_open = has_open_axes(c) && (!given_steps || *given_steps == Ints(given_steps->size(), 1));
  const auto positions = [&](std::string_view attribute, std::size_t position, std::int64_t otherwise) {
    if (c.has(attribute)) return to_shape(c.integers(attribute));
    const Value given = is_open ? for_every_axis(c, c.input(position), otherwise) : c.input(position);
    return c.sizes(given, kSigned, Call::Outside::clamp);
  };
  const Shape starts = positions("starts", 1, 0);
  const Shape ends = positions("ends", 2, kLargestSize);
  const Ints leading = ops::axis_range(0, static_cast<int>(starts.size()));
  const Ints axes = is_open ? leading : c.integers_from("axes", 3).value_or(leading);
  const Ints steps = is_open || !given_steps ? Ints(starts.size(), 1) : *given_steps;
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    reject("starts, ends, axes and steps differ in length");
  }
  Value x = c.input();
  for (std::size_t i = 0; i < axes.size(); ++i) x = ops::slice(x, axes[i], starts[i], ends[i], steps[i]);
  return x;
}

Values split(const Call& c) {
  const std::int64_t axis = c.integer("axis", 0);
  const auto parts = static_cast<std::int64_t>(c.output_count());
  if (c.integer("num_outputs", parts) != parts) reject("num_outputs is not the number of outputs");
  if (c.has("split")) return ops::split(c.input(), axis, to_shape(c.integers("split")));
  return c.has_input(1) ? ops::split(c.input(), axis, c.sizes(1)) : split_evenly(c.input(), axis, parts);
}

Value pad(const Call& c) {
  using ops::Border;
  const Value x = c.input();
  Shape amounts = to_shape(c.integers("pads"));
  Ints axes = ops::axis_range(0, x.rank());
  if (has_open_axes(c)) {
    for (const Value side : split_evenly(c.input(1), 0, 2))
      amounts = ops::joined(amounts, c.sizes(for_every_axis(c, side, 0), kSigned));
  } else {
    if (!c.has("pads")) amounts = c.sizes(1, kSigned);
    axes = c.integers_from("axes", 3).value_or(axes);
  }
  if (amounts.size() != 2 * axes.size()) reject("there are {} pads for {} axes", amounts.size(), axes.size());
  Shape before(x.rank());
  Shape after(x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[x.axis(axes[i])] = amounts[i];
    after[x.axis(axes[i])] = amounts[axes.size() + i];
  }
  const double fill = c.real("value", 0);
  const auto border = c.choice<std::optional<Border>>(
      "mode", {{"constant", {}}, {"edge", Border::edge}, {"reflect", Border::reflect}, {"wrap", Border::wrap}});
  if (border) return pad_with_border(x, before, after, *border);
  return ops::pad(x, before, after, c.has_input(2) ? ops::Operand(c.input(2)) : fill);
}

Value centre_crop_pad(const Call& c) {
  Value x = c.input();
  const Ints axes = c.integers("axes", ops::axis_range(0, x.rank()));
  const Shape sizes = c.sizes(1);
  if (sizes.size() != axes.size()) reject("there are {} sizes for {} axes", sizes.size(), axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i) x = centre_to(x, axes[i], sizes[i]);
  return x;
}

ops::BlockOrder block_order(const Call& c) {
  return c.choice<ops::BlockOrder>("mode",
                                   {{"DCR", ops::BlockOrder::block_first}, {"CRD", ops::BlockOrder::channel_first}});
}

Value eye_like(const Call& c) {
  const Value x = c.input();
  x.expect_rank(2, 2);
  return ops::eye(c.builder(), x.size(0), x.size(1), c.integer("k", 0), c.dtype("dtype", x.dtype()));
}

Value range(const Call& c) {
  c.ignore({"stash_type"});
  const Value start = ops::reshape(c.input(0), {});
  const Value limit = ops::reshape(c.input(1), {});
  const Value step = ops::reshape(c.input(2), {});
  const auto steps_between = [&] {
    if (is_float(start.dtype()))
      return ops::map(Fn::ceil, {(cast(limit, DType::f64) - cast(start, DType::f64)) / cast(step, DType::f64)});
    const Value span = cast(limit, DType::i64) - cast(start, DType::i64);
    const Value stride = abs(cast(step, DType::i64));
    return (maximum(select(less(step, 0), -span, span), 0) + stride - 1) / stride;
  };
  return progression(start, step, c.sizes(maximum(cast(steps_between(), DType::i64), 0)).at(0));
}

}  // namespace

void add_layout(OperatorTable& table) {
  table.add("CenterCropPad", centre_crop_pad);
  table.add("Concat", [](const Call& c) { return concat(c.inputs(), c.integer("axis")); });
  table.add("Constant", constant);
  table.add("ConstantOfShape", constant_of_shape);
  table.add("DepthToSpace",
            [](const Call& c) { return depth_to_space(c.input(), c.integer("blocksize"), block_order(c)); });
  table.add("Expand", [](const Call& c) { return expand(c.input(), c.sizes(1)); });
  table.add("EyeLike", eye_like);
  table.add("Flatten", flatten);
  table.add("Identity", [](const Call& c) { return Items{c.item(0)}; });
  table.add("Pad", pad);
  table.add("Range", range);
  table.add("Reshape", reshape);
  table.add("Shape", shape);
  table.add("Size", [](const Call& c) { return ops::full(c.builder(), DType::i64, {}, product(c.input().shape())); });
  table.add("Slice", slice, "Constant `steps`, and constant `axes` unless the steps are 1.");
  table.add("SpaceToDepth",
            [](const Call& c) { return space_to_depth(c.input(), c.integer("blocksize"), block_order(c)); });
  table.add("Split", split);
  table.add("Squeeze", squeeze,
            "Without `axes`, each dynamic size that may be 1 makes [variants](#ranks-that-depend-on-sizes).");
  table.add("Tile", [](const Call& c) { return tile(c.input(), c.sizes(1)); });
  table.add("Transpose", transpose);
  table.add("Trilu", [](const Call& c) {
    return triangle(c.input(), c.flag("upper", true), c.has_input(1) ? ops::Operand(ops::reshape(c.input(1), {})) : 0);
  });
  table.add("Unsqueeze", unsqueeze);
}

}  // namespace isobit::onnx
