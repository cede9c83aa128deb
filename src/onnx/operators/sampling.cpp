#include "ops/sampling.hpp"

#include <algorithm>
#include <iterator>

#include "base/errors.hpp"
#include "onnx/operators.hpp"
#include "onnx/operators/windows.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

using ops::Interpolation;
using Alignment = ops::Resampling::Alignment;
using Rounding = ops::Resampling::Rounding;

Interpolation interpolation_of(const Call& c, Interpolation usual) {
  using enum Interpolation;
  return c.choice<Interpolation>("mode", {{"", usual},
                                          {"nearest", nearest},
                                          {"linear", linear},
                                          {"bilinear", linear},
                                          {"cubic", cubic},
                                          {"bicubic", cubic}});
}

/// Only part of a joined list may depend on sizes or inputs.
std::vector<ops::Ratio> ratios_of(Value scales) {
  std::vector<ops::Ratio> ratios;
  if (const std::optional<Tensor> known = evaluate_constant(scales)) {
    for (std::int64_t i = 0; i < known->elements(); ++i)
      ratios.push_back(ops::simplest_ratio(static_cast<float>(real_at(*known, i))));
    return ratios;
  }
  scales.expect_rank(1, 1);
  const ir::Node& node = scales.node();
  const auto is_whole = [&](ir::Id part) { return scales.sibling(part).shape() == scales.shape(); };
  if (node.op != ir::Op::concat || scales.fixed_size(0) > std::int64_t{ir::kHighestRank} ||
      std::ranges::any_of(node.inputs, is_whole))
    return ops::simplest_ratios(scales, "scales");
  for (const ir::Id part : node.inputs) std::ranges::copy(ratios_of(scales.sibling(part)), std::back_inserter(ratios));
  return ratios;
}

std::vector<ops::ResizedAxis> by_scales(const Call& c, const Ints& axes, std::size_t position) {
  const Value x = c.input();
  std::vector<ops::Ratio> scales = c.has("scales") ? std::vector<ops::Ratio>() : ratios_of(c.input(position));
  for (const double scale : c.reals("scales")) scales.push_back(ops::simplest_ratio(static_cast<float>(scale)));
  if (scales.size() != axes.size()) reject("there are {} scales for {} axes", scales.size(), axes.size());
  std::vector<ops::ResizedAxis> targets;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const ops::Ratio& scale = scales[i];
    targets.push_back({x.axis(axes[i]), floordiv(x.size(axes[i]) * scale.numerator, scale.denominator), scale});
  }
  return targets;
}

std::vector<ops::ResizedAxis> by_sizes(Value x, const Ints& axes, const Shape& sizes) {
  if (sizes.size() != axes.size()) reject("there are {} sizes for {} axes", sizes.size(), axes.size());
  std::vector<ops::ResizedAxis> targets;
  targets.reserve(axes.size());
  for (std::size_t i = 0; i < axes.size(); ++i)
    targets.push_back({x.axis(axes[i]), sizes[i], {sizes[i], x.size(axes[i])}});
  return targets;
}

/// Upsample, and Resize in opset 10.
Value upsample(const Call& c) {
  return resize(c.input(), by_scales(c, ops::axis_range(0, c.input().rank()), 1),
                {interpolation_of(c, Interpolation::nearest), Alignment::origins, Rounding::up_if_shrinking});
}

ops::Resampling resampling_of(const Call& c) {
  return {.interpolation = interpolation_of(c, Interpolation::nearest),
          .alignment = c.choice<Alignment>("coordinate_transformation_mode",
                                           {{"half_pixel", Alignment::centres},
                                            {"pytorch_half_pixel", Alignment::centres_or_first},
                                            {"half_pixel_symmetric", Alignment::centres_symmetric},
                                            {"tf_half_pixel_for_nn", Alignment::centres_unshifted},
                                            {"align_corners", Alignment::corners},
                                            {"asymmetric", Alignment::origins},
                                            {"tf_crop_and_resize", Alignment::crop}}),
          .rounding = c.choice<Rounding>("nearest_mode", {{"round_prefer_floor", Rounding::half_down},
                                                          {"round_prefer_ceil", Rounding::half_up},
                                                          {"floor", Rounding::down},
                                                          {"ceil", Rounding::up}}),
          .cubic_coefficient = c.real("cubic_coeff_a", -0.75),
          .antialias = c.flag("antialias"),
          .exclude_outside = c.flag("exclude_outside"),
          .outside = c.real("extrapolation_value", 0)};
}

Value resize(const Call& c) {
  if (c.opset() < 11) return upsample(c);
  const Value x = c.input();
  const Ints axes = c.integers("axes", ops::axis_range(0, x.rank()));
  const bool sized = c.has_input(3) && c.input(3).shape() != Shape{0};
  std::vector<ops::ResizedAxis> targets = sized ? by_sizes(x, axes, c.sizes(3)) : by_scales(c, axes, 2);
  const auto largest = c.choice<std::optional<bool>>(
      "keep_aspect_ratio_policy", {{"stretch", std::nullopt}, {"not_larger", false}, {"not_smaller", true}});
  if (sized && largest) keep_aspect_ratio(x, targets, *largest);
  const ops::Resampling how = resampling_of(c);
  for (std::int64_t i = 0; how.alignment == Alignment::crop && i < std::ssize(targets); ++i) {
    targets[i].region = {pick(c.input(1), 0, i), pick(c.input(1), 0, std::ssize(targets) + i)};
  }
  return ops::resize(x, targets, how);
}

Value grid_sample(const Call& c) {
  using Outside = ops::GridSampling::Outside;
  const auto outside = c.choice<Outside>(
      "padding_mode", {{"zeros", Outside::zeros}, {"border", Outside::border}, {"reflection", Outside::reflection}});
  return ops::grid_sample(c.input(0), c.input(1),
                          {interpolation_of(c, Interpolation::linear), outside, c.flag("align_corners")});
}

Value affine_grid(const Call& c) {
  const Value sizes = c.input(1);
  return ops::affine_grid(c.input(0), c.sizes(narrow(sizes, 0, 2, sizes.size(0) - 2)), c.flag("align_corners"));
}

Value roi_align(const Call& c) {
  const bool half_pixel = c.choice<bool>("coordinate_transformation_mode",
                                         {{"", c.opset() >= 16}, {"half_pixel", true}, {"output_half_pixel", false}});
  return ops::roi_align(
      c.input(0),
      {c.input(1), c.input(2), c.integer("output_height", 1), c.integer("output_width", 1), c.real("spatial_scale", 1)},
      {c.integer("sampling_ratio", 0), half_pixel, c.choice<bool>("mode", {{"avg", false}, {"max", true}})});
}

Value max_roi_pool(const Call& c) {
  const Ints bins = c.integers("pooled_shape");
  if (bins.size() != 2) reject("pooled_shape must have two entries");
  const Value rows = c.input(1);
  return roi_max_pool(c.input(0), {narrow(rows, 1, 1, 4), cast(pick(rows, 1, 0), DType::i64), bins[0], bins[1],
                                   c.real("spatial_scale", 1)});
}

Value deform_conv(const Call& c) {
  return deformable_conv(c.input(0), c.input(1), c.optional_input(3), window_of(c), c.integer("group", 1),
                         {c.input(2), c.optional_input(4), c.integer("offset_group", 1)});
}

}  // namespace

void add_sampling(OperatorTable& table) {
  table.add("AffineGrid", affine_grid);
  table.add("DeformConv", deform_conv, "Up to 4 spatial axes.");
  table.add("GridSample", grid_sample, "Up to 4 spatial axes.");
  table.add("MaxRoiPool", max_roi_pool);
  table.add("Resize", resize, "`scales` that are not constant split the run.");
  table.add("RoiAlign", roi_align, "At most 65,536 samples along each axis of a bin.");
  table.add("Upsample", upsample, "As Resize.");
}

}  // namespace isobit::onnx
