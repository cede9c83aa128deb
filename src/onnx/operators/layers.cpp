// Products, convolutions, pooling and normalisations.
#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "onnx/operators/windows.hpp"
#include "ops/convolution.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/normalisation.hpp"
#include "ops/open_convolution.hpp"
#include "ops/pooling.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

constexpr float kEpsilon = 1e-5F;

Value gemm(const Call& c) {
  const auto matrix = [&](std::size_t position, std::string_view attribute) {
    return c.flag(attribute) ? transpose(c.input(position)) : c.input(position);
  };
  return ops::gemm(matrix(0, "transA"), matrix(1, "transB"), c.optional_input(2), c.real("alpha", 1),
                   c.real("beta", 1));
}

Value einsum(const Call& c) {
  const Values operands = c.inputs();
  std::vector<bool> is_weight(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) is_weight[i] = c.is_initializer(i);
  return ops::einsum(c.text("equation"), operands, is_weight);
}

Value grouped_matmul(const Call& c) {
  return ops::grouped_matmul(c.input(0), c.flag("transB") ? transpose(c.input(1)) : c.input(1), c.input(2),
                             c.optional_input(3));
}

/// A filter that is computed may have open sizes, which `kernel_shape` then fixes.
Value filter_of(const Call& c) {
  const Value filter = c.input(1);
  const Shape taps = to_shape(c.integers("kernel_shape"));
  if (std::ssize(taps) + 2 != filter.rank() || static_sizes(filter.sizes(2, filter.rank()))) return filter;
  for (int axis = 2; axis < filter.rank(); ++axis)
    c.builder().require_equal(filter.size(axis), taps[axis - 2], "the filter does not have the sizes in kernel_shape");
  return reshape(filter, ops::joined(filter.sizes(0, 2), taps));
}

Value conv(const Call& c) {
  const Value filter = filter_of(c);
  Translation& translation = c.scope().translation();
  const bool is_open = filter.dtype() == DType::f32 && !static_sizes(filter.shape());
  translation.met_open_filter = translation.met_open_filter || is_open;
  const bool is_slow = is_open && translation.allows_open_filters;
  if (is_slow)
    c.note("a filter's size is open, so each run stores all its windows; fix that size in shapes to make it fast");
  return (is_slow ? ops::open_conv : ops::conv)(c.input(0), filter, c.optional_input(2), window_of(c),
                                                c.integer("group", 1));
}

Value conv_transpose(const Call& c) {
  ops::TransposedSize size{c.integers("output_padding"), c.integers("output_shape")};
  if (size.space.size() > 2 && std::ssize(size.space) == c.input().rank())
    size.space.erase(size.space.begin(), size.space.begin() + 2);
  return ops::conv_transpose(c.input(0), filter_of(c), c.optional_input(2), window_of(c), c.integer("group", 1), size);
}

Value col2im(const Call& c) {
  ops::Window window = window_of(c);
  window.size = c.constant_integers(2);
  return fold_columns(c.input(), c.sizes(1), window);
}

Values causal_conv(const Call& c) {
  const bool gated = c.choice<bool>("activation", {{"none", false}, {"silu", true}, {"swish", true}});
  const ops::CausalConv made =
      ops::causal_conv(c.input(0), c.input(1), c.optional_input(2), c.optional_input(3), c.integer("dilation", 1));
  return {gated ? ops::map(Fn::silu, {made.output}) : made.output, made.state};
}

Values max_pool(const Call& c) {
  const bool column_major = c.flag("storage_order");
  Values outputs{ops::max_pool(c.input(), window_of(c))};
  if (c.output_count() > 1) outputs.push_back(max_pool_positions(c.input(), window_of(c), column_major));
  return outputs;
}

Value max_unpool(const Call& c) {
  const Value x = c.input();
  Shape shape = x.sizes(0, 2);
  for (const ops::Sweep& sweep : unplaced_sweeps(window_of(c), x.rank() - 2)) {
    shape.push_back((x.size(std::ssize(shape)) - 1) * sweep.stride + sweep.extent() - sweep.before - sweep.after);
  }
  return unpool(x, c.input(1), c.has_input(2) ? c.sizes(2) : shape);
}

Ints spatial_axes(const Call& c) { return ops::axis_range(2, c.input().rank()); }
Ints trailing_axes(const Call& c) { return ops::axis_range(c.input().axis(c.integer("axis", -1)), c.input().rank()); }
ops::Affine affine(const Call& c) { return {c.optional_input(1), c.optional_input(2)}; }

Values batch_norm(const Call& c) {
  c.ignore({"is_test", "spatial"});
  const Value x = c.input();
  const double epsilon = c.real("epsilon", kEpsilon);
  const double momentum = c.real("momentum", 0.9F);
  if (!c.flag("training_mode")) {
    // With spatial = 0, which opset 7 allows, each position has statistics of its own.
    const Value rows = c.input(1).rank() > 1 ? reshape_axes(x, 1, x.rank(), {-1}) : x;
    return {reshape(ops::batch_norm(rows, c.input(1), c.input(2), {c.input(3), c.input(4)}, epsilon), x.shape())};
  }
  Ints axes = spatial_axes(c);
  axes.push_back(0);
  const ops::Moments batch = moments(x, axes);
  const auto running = [&](Value old, Value found) {
    return rounded_once(
        old, [&](Value v) { return v * momentum + cast(reshape(found, v.shape()), v.dtype()) * (1 - momentum); });
  };
  return {ops::batch_norm(x, c.input(1), c.input(2), batch, epsilon), running(c.input(3), batch.mean),
          running(c.input(4), batch.variance)};
}

Values layer_norm(const Call& c) {
  const double epsilon = c.real("epsilon", kEpsilon);
  const DType statistics = c.dtype("stash_type", DType::f32);
  const Value y = ops::layer_norm(c.input(), trailing_axes(c), affine(c), epsilon);
  if (c.output_count() == 1) return {y};
  const ops::KeepFloat32 inside(c.builder());
  const ops::Moments found = moments(c.input(), trailing_axes(c));
  return {y, cast(found.mean, statistics), cast(1 / sqrt(found.variance + epsilon), statistics)};
}

Value rms_norm(const Call& c) {
  c.ignore({"stash_type"});
  return cast(ops::rms_norm(c.input(), trailing_axes(c), c.input(1), c.real("epsilon", kEpsilon)), c.input(1).dtype());
}

Value group_norm(const Call& c) {
  c.ignore({"stash_type"});
  return ops::group_norm(c.input(), c.integer("num_groups"), affine(c), c.real("epsilon", kEpsilon));
}

Value local_response_norm(const Call& c) {
  return ops::local_response_norm(c.input(),
                                  {c.integer("size"), c.real("alpha", 1e-4F), c.real("beta", 0.75), c.real("bias", 1)});
}

}  // namespace

ops::Window window_of(const Call& c) {
  using enum ops::Padding;
  const Ints pads = c.integers("pads");
  if (pads.size() % 2 != 0) reject("there is an odd number of pads");
  const bool unpadded = c.text("auto_pad", "") == "VALID";
  if (unpadded && pads != Ints(pads.size(), 0))
    fail("auto_pad is VALID, but pads asks for padding. Remove one of the two attributes from the node.");
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  return {
      .size = c.integers("kernel_shape"),
      .strides = c.integers("strides"),
      .dilations = c.integers("dilations"),
      .before = {pads.begin(), middle},
      .after = {middle, pads.end()},
      .padding = c.choice<ops::Padding>(
          "auto_pad",
          {{"NOTSET", given}, {"", given}, {"VALID", given}, {"SAME_UPPER", same_upper}, {"SAME_LOWER", same_lower}}),
      .round_up = c.flag("ceil_mode") && !unpadded};
}

void add_layers(OperatorTable& table) {
  table.add("Det", [](const Call& c) { return determinant(c.input()); });
  table.add("Einsum", einsum, "Contracts from left to right.");
  table.add("Gemm", gemm);
  table.add("GroupedMatMul", grouped_matmul, "Multiplies every row by every group, then selects.");
  table.add("MatMul", [](const Call& c) { return matmul(c.input(0), c.input(1)); });

  table.add("CausalConvWithState", causal_conv);
  table.add("Col2Im", col2im, "Constant `block_shape`.");
  table.add("Conv", conv,
            "A filter of open size needs `kernel_shape` or `shapes`, except in float32, where it is slow.");
  table.add("ConvTranspose", conv_transpose, "The filter's shape is fixed, or given by `kernel_shape`.");

  table.add("AveragePool",
            [](const Call& c) { return average_pool(c.input(), window_of(c), c.flag("count_include_pad")); });
  table.add("GlobalAveragePool", [](const Call& c) { return mean(c.input(), spatial_axes(c)); });
  table.add("GlobalLpPool", [](const Call& c) { return norm(c.input(), spatial_axes(c), c.integer("p", 2)); });
  table.add("GlobalMaxPool", [](const Call& c) { return reduce(Fn::max, c.input(), spatial_axes(c)); });
  table.add("LpPool", [](const Call& c) { return norm_pool(c.input(), window_of(c), c.integer("p", 2)); });
  table.add("MaxPool", max_pool);
  table.add("MaxUnpool", max_unpool);

  table.add("BatchNormalization", batch_norm);
  table.add("GroupNormalization", group_norm);
  table.add("InstanceNormalization",
            [](const Call& c) { return instance_norm(c.input(), affine(c), c.real("epsilon", kEpsilon)); });
  table.add("LRN", local_response_norm);
  table.add("LayerNormalization", layer_norm);
  table.add("LpNormalization",
            [](const Call& c) { return normalise(c.input(), c.integer("axis", -1), c.integer("p", 2)); });
  table.add("MeanVarianceNormalization", [](const Call& c) {
    return standardise(c.input(), c.integers("axes", {0, 2, 3}), c.real("epsilon", 1e-9F));
  });
  table.add("RMSNormalization", rms_norm);
}

}  // namespace isobit::onnx
