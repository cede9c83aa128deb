// Pooling, resizing and sampling.
#include "ops/sampling.hpp"

#include <array>
#include <bit>

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/pooling.hpp"
#include "ops/reduction.hpp"
#include "ops/sizes.hpp"

namespace isobit::aten {
namespace {

using ops::Interpolation;

/// The 2 in "max_pool2d".
int spatial_axes(const Call& c) { return c.op()[c.op().find_first_of("123")] - '0'; }

ops::Window window_of(const Call& c) {
  const auto per_axis = [&](std::string_view name) {
    const Ints given = c.integers(name);
    return given.size() == 1 ? Ints(spatial_axes(c), given[0]) : given;
  };
  return {.size = per_axis("kernel_size"),
          .strides = per_axis(c.integers("stride").empty() ? "kernel_size" : "stride"),
          .dilations = per_axis("dilation"),
          .before = per_axis("padding"),
          .after = per_axis("padding"),
          .round_up = c.flag("ceil_mode")};
}

/// A pooling's input may lack the batch axis, and then its results do.
Value batched(const Call& c) { return with_rank(c.tensor(), spatial_axes(c) + 2); }
Value like_input(const Call& c, Value y) { return y.rank() == c.tensor().rank() ? y : squeeze(y, {0}); }

Values max_pool(const Call& c) {
  const Value x = batched(c);
  Values results{like_input(c, ops::max_pool(x, window_of(c)))};
  if (c.uses_result(1))
    results.push_back(like_input(c, max_pool_positions(x, window_of(c), false) % product(x.sizes(2, x.rank()))));
  return results;
}

/// Reduces bins that may overlap and differ in size. An average has the bits that a plain pooling would give.
template <Fn fn>
Value adaptive_pool(const Call& c) {
  const Value x = batched(c);
  const Ints bins = c.integers("output_size");
  if (std::ssize(bins) != spatial_axes(c)) fail("output_size does not have one entry per axis");
  const Ints space = ops::axis_range(2, x.rank());
  if (product(to_shape(bins)) == 1) return like_input(c, fn == Fn::add ? mean(x, space) : reduce(fn, x, space));

  ops::Window window;
  for (const std::int64_t axis : space) {
    const std::int64_t size = x.size(axis).constant().value_or(0);
    if (size > 0 && size % ops::positive(bins[axis - 2], "an output size") == 0)
      window.size.push_back(size / bins[axis - 2]);
  }
  window.strides = window.size;
  if (window.size.size() == bins.size())
    return like_input(c, fn == Fn::add ? average_pool(x, window, true) : ops::max_pool(x, window));

  Value y = fn == Fn::add ? widen(x) : x;
  Value terms = ops::full(c.builder(), DType::i64, {}, 1);
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    const std::int64_t count = bins[axis - 2];
    const Value bin = ops::iota(c.builder(), count, 1);
    const Value first = bin * x.size(axis) / count;
    const Value end = ((bin + 1) * x.size(axis) + (count - 1)) / count;
    const Value taps = first + ops::iota(c.builder(), ceildiv(x.size(axis), count) + 1);
    const int trailing = x.rank() - 1 - axis;
    Value windows = take(y, minimum(taps, end - 1), axis);
    if (fn == Fn::add) windows = select(with_trailing_axes(less(taps, end), trailing), windows, 0);
    y = squeeze(reduce(fn, windows, {axis + 1}), {axis + 1});
    terms = terms * with_trailing_axes(squeeze(end - first, {1}), trailing);
  }
  return like_input(c, fn == Fn::add ? ops::map(Fn::div, {y, cast(terms, y.dtype())}, x.dtype()) : y);
}

struct Target {
  ops::ResizedAxis resized;
  /// The factor that the caller gave, which decides positions even if the size was rounded.
  std::optional<double> factor;
};

std::vector<Target> targets_of(const Call& c) {
  const Value x = c.tensor();
  const Shape sizes = c.sizes("output_size");
  const std::vector<double> listed = c.reals("scale_factors");
  std::vector<Target> targets;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const std::string own_name = x.rank() == 3 ? "scales" : format("scales_{}", "dhw"[axis + 3 - x.rank()]);
    const std::optional<double> factor = listed.empty() ? c.literal(own_name) : listed.at(axis - 2);
    const std::optional<ops::Ratio> ratio =
        factor ? std::optional(ops::simplest_ratio(static_cast<float>(*factor))) : std::nullopt;
    Expr size;
    if (!sizes.empty()) {
      size = sizes.at(axis - 2);
    } else if (const std::optional<std::int64_t> fixed = c.fixed_size(axis)) {
      size = *fixed;
    } else if (ratio && std::has_single_bit(static_cast<std::uint64_t>(*ratio->denominator.constant()))) {
      size = floordiv(x.size(axis) * ratio->numerator, ratio->denominator);
    } else {
      fail("its size depends on how a product of floats is rounded");
    }
    targets.push_back({{axis, size, ratio.value_or(ops::Ratio{size, x.size(axis)})}, factor});
  }
  return targets;
}

/// 1 where the two are equal, and otherwise 0.
Expr is_equal(const Expr& a, const Expr& b) { return 1 - ops::is_positive(max(a - b, b - a)); }

/// The whole factor by which an axis grows, if positions in float32 are sure to repeat each element that often.
std::optional<std::int64_t> repetitions(const Target& target, const Expr& input) {
  const std::optional<std::int64_t> times = floordiv(target.resized.size, max(input, 1)).constant();
  const double factor = target.factor.value_or(static_cast<double>(times.value_or(0)));
  const auto whole = static_cast<std::int64_t>(factor);
  const bool repeats = static_cast<double>(whole) == factor && whole > 0 && input * whole == target.resized.size;
  return repeats && static_cast<float>(1 / factor) * factor >= 1 ? std::optional(whole) : std::nullopt;
}

/// PyTorch finds positions in float32, and its roundings decide which element is taken.
Value nearest(const Call& c) {
  // Its CPU has another kernel for images whose height and width add up to no more than this. That one ignores the
  // factor of an axis that keeps or doubles its size.
  constexpr std::int64_t kSmallImage = 128;
  const bool exact = c.op().find("exact") != std::string_view::npos;
  const std::vector<Target> targets = targets_of(c);
  const Expr is_small = exact || targets.size() != 2
                            ? 0
                            : ops::is_positive(kSmallImage + 1 - targets[0].resized.size - targets[1].resized.size);
  Value x = c.tensor();
  for (const Target& target : targets) {
    const int axis = target.resized.axis;
    const Expr input = x.size(axis);
    const Expr& output = target.resized.size;
    if (const std::optional<std::int64_t> times = repetitions(target, input)) {
      x = repeat_each(x, axis, *times);
      continue;
    }
    const ops::KeepFloat32 inside(c.builder());
    const auto number = [&](const ops::Operand& value) { return ops::full(c.builder(), DType::f32, {}, value); };
    Value step = number(input) / number(output);
    if (target.factor) {
      const Expr ignores_factor = is_small * max(is_equal(output, input), is_equal(output, 2 * input));
      step = select(equal(number(ignores_factor), 1), step, 1 / *target.factor);
    }
    const Value position = cast(ops::iota(c.builder(), output), DType::f32);
    x = take(x, minimum(cast((exact ? position + 0.5 : position) * step, DType::i64), input - 1), axis);
  }
  return x;
}

template <Interpolation interpolation, bool antialias = false>
Value interpolate(const Call& c) {
  if (!is_float(c.dtype())) fail("it interpolates integers");
  const bool corners = c.flag("align_corners");
  if (antialias && corners) fail("it has both antialias and align_corners");
  std::vector<ops::ResizedAxis> axes;
  for (const auto& [resized, factor] : targets_of(c)) {
    ops::Ratio& scale = axes.emplace_back(resized).scale;
    // All of PyTorch's kernels but the plain cubic one leave an axis alone whose factor is too small to change its
    // size.
    if (factor && *factor > 1 && *factor < 2 && (antialias || interpolation == Interpolation::linear)) {
      const Expr keeps = is_equal(resized.size, c.tensor().size(resized.axis));
      scale.numerator = scale.numerator - keeps * (scale.numerator - scale.denominator);
    }
  }
  using Alignment = ops::Resampling::Alignment;
  return resize(c.tensor(), axes,
                {.interpolation = interpolation,
                 .alignment = corners ? Alignment::corners : Alignment::centres,
                 .cubic_coefficient = antialias ? -0.5 : -0.75,
                 .antialias = antialias,
                 .exclude_outside = antialias});
}

Value grid_sample(const Call& c) {
  constexpr std::array kInterpolations{Interpolation::linear, Interpolation::nearest, Interpolation::cubic};
  const std::int64_t mode = ops::in_range(c.integer("interpolation_mode"), 0, 2, "the mode");
  const std::int64_t outside = ops::in_range(c.integer("padding_mode"), 0, 2, "the padding mode");
  return ops::grid_sample(
      c.tensor(0), c.tensor(1),
      {kInterpolations[mode], static_cast<ops::GridSampling::Outside>(outside), c.flag("align_corners")});
}

}  // namespace

void add_sampling(OperatorTable& table) {
  table.add("max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices", max_pool);
  table.add("avg_pool1d avg_pool2d avg_pool3d", [](const Call& c) {
    return like_input(c, average_pool(batched(c), window_of(c), c.flag("count_include_pad")));
  });
  table.add("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
            adaptive_pool<Fn::add>);
  table.add("adaptive_max_pool2d adaptive_max_pool3d", adaptive_pool<Fn::max>);

  const auto add_both = [&](const std::string& name, OperatorTable::Function function) {
    table.add(format("{0} {0}.vec", name), function);
  };
  for (const int axes : {1, 2, 3}) {
    add_both(format("upsample_nearest{}d", axes), nearest);
    add_both(format("_upsample_nearest_exact{}d", axes), nearest);
  }
  for (const char* name : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"})
    add_both(name, interpolate<Interpolation::linear>);
  add_both("upsample_bicubic2d", interpolate<Interpolation::cubic>);
  add_both("_upsample_bilinear2d_aa", interpolate<Interpolation::linear, true>);
  add_both("_upsample_bicubic2d_aa", interpolate<Interpolation::cubic, true>);
  table.add("grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample);
}

}  // namespace isobit::aten
