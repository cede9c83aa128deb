// Reading x[batch, channels, space…] at positions that are data.
#pragma once

#include "ops/resize.hpp"
#include "ops/window.hpp"

namespace isobit::ops {

struct GridSampling {
  enum class Outside : std::uint8_t { zeros, border, reflection };

  Interpolation interpolation = Interpolation::linear;
  Outside outside = Outside::zeros;
  /// -1 and 1 are the centres of the corner elements, and not their outer edges.
  bool align_corners = false;
};
/// grid[batch, out_space…, coordinates] holds positions in [-1, 1], for the last spatial axis first.
Value grid_sample(Value x, Value grid, const GridSampling& how);
/// The grid that the matrices theta[batch, n, n + 1] make of a regular one with these spatial sizes.
Value affine_grid(Value theta, const Shape& space, bool align_corners);

/// Rectangles of images, each divided into height × width bins.
struct Regions {
  Value boxes;   // [count, 4]: left, top, right, bottom
  Value images;  // [count]: positions in the batch
  std::int64_t height, width;
  double scale = 1;  // of the boxes
};
struct RoiSampling {
  /// Per bin and axis. 0: as many as the bin is large.
  std::int64_t samples = 0;
  bool half_pixel = true;
  /// In place of the mean: the largest of the weighted neighbours of any sample.
  bool largest = false;
};
Value roi_align(Value x, const Regions& regions, const RoiSampling& how);
/// The maximum of each bin, and 0 for an empty one.
Value roi_max_pool(Value x, const Regions& regions);

struct Deformation {
  Value offsets;            // [batch, groups * taps * spatial axes, out_space…]
  OptionalValue weights{};  // [batch, groups * taps, out_space…]
  std::int64_t groups = 1;
};
/// A convolution whose taps are moved, and read by linear interpolation.
Value deformable_conv(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups,
                      const Deformation& deformation);

}  // namespace isobit::ops
