#include "ops/sampling.hpp"

#include <algorithm>

#include "ops/convolution.hpp"
#include "ops/elementwise.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

using Outside = GridSampling::Outside;

constexpr double kCubicCoefficient = -0.75;
constexpr int kMostSampledAxes = 4;

/// A whole position along one axis, as a float, and its weight.
struct Tap {
  Value position, weight;
};
using Taps = std::vector<Tap>;

Taps linear_taps(Value position) {
  const Value low = floor(position);
  return {{low, low + 1 - position}, {low + 1, position - low}};
}

/// The weighted elements of x[leading…, space…, channels], one for each way to pick a tap on every spatial axis.
/// What lies outside x is zero.
Values weighted_neighbours(Value x, const Values& leading, const std::vector<Taps>& axes) {
  struct Corner {
    Values indices;
    Value weight, inside;
  };
  std::vector<Corner> corners{{leading, full(x.builder(), x.dtype(), {}, 1), full(x.builder(), DType::boolean, {}, 1)}};
  for (const Taps& taps : axes) {
    std::vector<Corner> extended;
    for (const Corner& corner : corners) {
      for (const auto& [position, weight] : taps) {
        const bool first = corner.indices.size() == leading.size();
        const Value inside = less_equal(0, position) & less(position, x.size(std::ssize(corner.indices)));
        extended.push_back(
            {corner.indices, first ? weight : corner.weight * weight, first ? inside : corner.inside & inside});
        extended.back().indices.push_back(cast(position, DType::i64));
      }
    }
    corners = std::move(extended);
  }
  Values terms;
  for (const Corner& corner : corners) {
    const Value weight = unsqueeze(cast(corner.weight, x.dtype()), {-1});
    terms.push_back(select(unsqueeze(corner.inside, {-1}), gather(x, corner.indices) * weight, 0));
  }
  return terms;
}

Value brought_inside(Value position, const Expr& size, const GridSampling& how) {
  if (how.outside == Outside::zeros) return position;
  if (how.outside == Outside::reflection) {
    const double low = how.align_corners ? 0 : -0.5;
    const Expr period = max(2 * (how.align_corners ? size - 1 : size), 1);
    const Value phase = abs(position - low) % period;
    position = minimum(phase, period - phase) + low;
  }
  return clamp(position, 0, size - 1);
}

Taps grid_taps(Value coordinate, const Expr& size, const GridSampling& how) {
  const Value position = how.align_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
  if (how.interpolation == Interpolation::linear) return linear_taps(brought_inside(position, size, how));
  if (how.interpolation == Interpolation::nearest) {
    return {{map(Fn::round, {brought_inside(position, size, how)}), full(position.builder(), position.dtype(), {}, 1)}};
  }
  Taps taps;
  for (int offset = -1; offset <= 2; ++offset) {
    const Value tap = floor(position) + offset;
    taps.push_back({brought_inside(tap, size, how),
                    interpolation_weight(abs(tap - position), how.interpolation, kCubicCoefficient)});
  }
  return taps;
}

/// Edge 0 to 3 of each box, scaled.
Value edge(const Regions& regions, int which) {
  regions.boxes.expect_rank(2, 2);
  return widen(pick(regions.boxes, 1, which)) * regions.scale;
}

/// Along one axis: the start of each region, the size of its bins, and their number of samples.
Value roi_bins(const Regions& regions, int first_edge, std::int64_t bins, const RoiSampling& how) {
  const Value start = edge(regions, first_edge) - (how.half_pixel ? 0.5 : 0);
  const Value length = edge(regions, first_edge + 2) - edge(regions, first_edge);
  const Value size = (how.half_pixel ? length : maximum(length, 1)) / positive(bins, "the number of bins");
  const Value samples =
      how.samples > 0 ? full(size.builder(), size.dtype(), size.shape(), how.samples) : map(Fn::ceil, {size});
  return stack({start, size, samples}, 1);
}

/// Whether each position of an axis lies in each bin: [regions, bins, size].
Value bin_members(const Regions& regions, int first_edge, std::int64_t bins, const Expr& size) {
  const auto rounded_edge = [&](int which) {
    const Value exact = with_trailing_axes(edge(regions, which), 2);
    return map(Fn::trunc, {exact + sign(exact) * 0.5});
  };
  const Value start = rounded_edge(first_edge);
  const Value length = maximum(rounded_edge(first_edge + 2) - start + 1, 1) / positive(bins, "the number of bins");
  const Value bin = cast(iota(start.builder(), bins, 1), start.dtype());
  const Value position = cast(iota(start.builder(), size), start.dtype()) - start;
  return less_equal(floor(bin * length), position) & less(position, map(Fn::ceil, {(bin + 1) * length}));
}

}  // namespace

Value grid_sample(Value x, Value grid, const GridSampling& how) {
  x.expect_rank(3, 2 + kMostSampledAxes);
  grid.expect_rank(x.rank(), x.rank());
  const int axes = x.rank() - 2;
  x.builder().require_equal(grid.size(-1), axes, "the grid does not have one coordinate per spatial axis");
  x.builder().require_equal(grid.size(0), x.size(0), "the grid and the input differ in batch size");
  const Value result = rounded_once(is_float(x.dtype()) ? x : cast(x, DType::f64), [&](Value v) {
    std::vector<Taps> taps;
    taps.reserve(axes);
    for (int axis = 0; axis < axes; ++axis)
      taps.push_back(grid_taps(widen(pick(grid, -1, axes - 1 - axis)), x.size(2 + axis), how));
    return fold(Fn::add, weighted_neighbours(move_axis(v, 1, -1), {iota(x.builder(), grid.size(0), axes)}, taps));
  });
  return move_axis(cast(result, x.dtype()), -1, 1);
}

Value affine_grid(Value theta, const Shape& space, bool align_corners) {
  theta.expect_rank(3, 3);
  const int axes = static_cast<int>(space.size());
  theta.builder().require_equal(theta.size(2), axes + 1, "the matrices do not fit the number of spatial axes");
  return rounded_once(theta, [&](Value matrices) {
    const auto column = [&](int which) { return reshape_axes(pick(matrices, 2, which), 1, 1, Shape(axes, 1)); };
    Values terms;
    for (int which = 0; which < axes; ++which) {
      const Expr& size = space[axes - 1 - which];
      const Value centred = cast(iota(theta.builder(), size, which + 1) * 2 - (size - 1), matrices.dtype());
      terms.push_back(column(which) * (centred / (align_corners ? max(size - 1, 1) : size)));
    }
    terms.push_back(column(axes));
    return fold(Fn::add, terms);
  });
}

Value roi_align(Value x, const Regions& regions, const RoiSampling& how) {
  x.expect_rank(4, 4);
  return rounded_once(x, [&](Value v) {
    const Value bins = stack({roi_bins(regions, 1, regions.height, how), roi_bins(regions, 0, regions.width, how)}, 1);
    const ir::Id pooled = x.builder().pool_bins(how.largest ? Fn::max : Fn::add, move_axis(v, 1, -1).id(),
                                                cast(regions.images, DType::i64).id(), cast(bins, v.dtype()).id(),
                                                regions.height, regions.width);
    return move_axis(x.sibling(pooled), -1, 1);
  });
}

Value roi_max_pool(Value x, const Regions& regions) {
  x.expect_rank(4, 4);
  const KeepFloat32 inside(x.builder());
  const Value down = bin_members(regions, 1, regions.height, x.size(2));
  const Value across = bin_members(regions, 0, regions.width, x.size(3));
  const auto pool_last = [](Value y, Value members) {
    const Value chosen = unsqueeze(members, {1, 2});
    const Value largest = reduce(Fn::max, select(chosen, unsqueeze(y, {3}), -kInfinity), {4});
    return transpose(squeeze(select(reduce(Fn::max, chosen, {4}), largest, 0), {4}));
  };
  return pool_last(pool_last(take(x, regions.images, 0), across), down);
}

Value deformable_conv(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups,
                      const Deformation& deformation) {
  window.size = taps_of(filter);
  x.expect_rank(filter.rank(), std::min(filter.rank(), 2 + kMostSampledAxes));
  Builder& builder = x.builder();
  const int axes = x.rank() - 2;
  const std::vector<Sweep> sweeps = sweeps_over(x.sizes(2, x.rank()), window);
  const Shape out_space = counts_of(sweeps);
  const Shape per_group{x.size(0), positive(deformation.groups, "the number of offset groups")};
  const Shape per_tap = joined(per_group, to_shape(window.size));

  const Value columns = rounded_once(x, [&](Value v) {
    const Value offsets = reshape(widen(deformation.offsets), joined(joined(per_tap, {axes}), out_space));
    std::vector<Taps> taps;
    for (int axis = 0; axis < axes; ++axis) {
      const Sweep& sweep = sweeps[axis];
      const Value regular = iota(builder, sweep.size, 2 * axes - 1 - axis) * sweep.dilation +
                            iota(builder, sweep.count, axes - 1 - axis) * sweep.stride - sweep.before;
      taps.push_back(linear_taps(pick(offsets, 2 + axes, axis) + cast(regular, offsets.dtype())));
    }
    const Values leading{iota(builder, per_group[0], 2 * axes + 1), iota(builder, per_group[1], 2 * axes)};
    const Value grouped = move_axis(reshape_axes(v, 1, 2, {deformation.groups, -1}), 2, -1);
    Value samples = fold(Fn::add, weighted_neighbours(grouped, leading, taps));
    if (deformation.weights) samples = samples * reshape(*deformation.weights, joined(joined(per_tap, out_space), {1}));
    return move_axis(samples, -1, 2);
  });
  const Expr depth = product(filter.sizes(1, filter.rank()));
  const Value y = matmul(reshape(filter, {positive(groups, "the number of groups"), -1, depth}),
                         reshape(columns, {x.size(0), groups, depth, product(out_space)}));
  return add_channel_bias(reshape(y, joined({x.size(0), filter.size(0)}, out_space)), bias);
}

}  // namespace isobit::ops
