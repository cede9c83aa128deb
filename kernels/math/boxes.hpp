// The arithmetic of Builder::suppress and Builder::pool_bins.
#pragma once

#include "math/ops.hpp"

namespace isobit::math {

struct Box {
  float top, left, bottom, right;
};

ISOBIT_FN bool is_candidate(float score, float threshold) { return !(score <= threshold) && !is_nan(score); }

// Whether the intersection over the union exceeds the threshold. A NaN makes an area NaN, and so gives false.
ISOBIT_FN bool overlaps(const Box& a, const Box& b, float threshold) {
  const float height = (a.bottom < b.bottom ? a.bottom : b.bottom) - (a.top > b.top ? a.top : b.top);
  const float width = (a.right < b.right ? a.right : b.right) - (a.left > b.left ? a.left : b.left);
  const bool meet = (height < width ? height : width) > 0;
  if (!meet && threshold >= 0) return false;
  const float shared = meet ? height * width : 0;
  const float both = (a.bottom - a.top) * (a.right - a.left) + (b.bottom - b.top) * (b.right - b.left);
  return shared / (both - shared) > threshold;
}

// The samples of one bin along one axis. Those in [first, end) are near enough to the image to count.
template <class T>
struct BinAxis {
  T start, size;
  int count, first, end;
  i64 extent;
};

template <class T>
ISOBIT_FN T sample_position(const BinAxis<T>& axis, int sample) {
  return axis.start + (T(sample) + T(0.5)) * axis.size / T(axis.count);
}

// `bins` has the region's start, a bin's size and its number of samples.
template <class T>
ISOBIT_FN BinAxis<T> bin_axis(const T* bins, i64 bin, i64 extent) {
  constexpr int kMostSamples = 1 << 16;
  const int count = bins[2] >= T(kMostSamples) ? kMostSamples : bins[2] >= 1 ? int(bins[2]) : 0;
  BinAxis<T> axis{bins[0] + T(bin) * bins[1], bins[1], count, 0, extent > 0 ? count : 0, extent};
  const auto is_near = [&](int sample) {
    const T position = sample_position(axis, sample);
    return position >= -1 && position <= T(extent);
  };
  while (axis.first < axis.end && !is_near(axis.first)) ++axis.first;
  while (axis.first < axis.end && !is_near(axis.end - 1)) --axis.end;
  return axis;
}

template <class T>
struct Neighbours {
  i64 low, high;
  T low_weight, high_weight;
};

template <class T>
ISOBIT_FN Neighbours<T> neighbours_of(const BinAxis<T>& axis, int sample) {
  const T position = sample_position(axis, sample);
  const i64 low = position > 0 ? i64(position) : 0, last = axis.extent - 1;
  if (low >= last) return {last, last, 1, 0};
  const T fraction = position > 0 ? position - T(low) : 0;
  return {low, low + 1, 1 - fraction, fraction};
}

// Pools one bin of image[rows, columns, channels] into `results`, for `count` adjacent channels.
template <bool kLargest, class T>
ISOBIT_FN void pool_bin(const T* __restrict__ image, i64 channels, const BinAxis<T>& down, const BinAxis<T>& across,
                        T* __restrict__ results, i64 count) {
  const bool is_empty = down.count == 0 || across.count == 0;
  const bool is_whole = down.end - down.first == down.count && across.end - across.first == across.count;
  const T start = kLargest && is_whole && !is_empty ? T(float_from_bits(0xff800000)) : 0;
  for (i64 c = 0; c < count; ++c) results[c] = start;
  for (int i = down.first; i < down.end; ++i) {
    const Neighbours<T> y = neighbours_of(down, i);
    const T* above = image + y.low * across.extent * channels;
    const T* below = image + y.high * across.extent * channels;
    for (int j = across.first; j < across.end; ++j) {
      const Neighbours<T> x = neighbours_of(across, j);
      const i64 left = x.low * channels, right = x.high * channels;
      for (i64 c = 0; c < count; ++c) {
        const T a = above[left + c] * (y.low_weight * x.low_weight);
        const T b = above[right + c] * (y.low_weight * x.high_weight);
        const T d = below[left + c] * (y.high_weight * x.low_weight);
        const T e = below[right + c] * (y.high_weight * x.high_weight);
        results[c] = kLargest ? max(results[c], max(max(a, b), max(d, e))) : results[c] + (a + b + d + e);
      }
    }
  }
  if (kLargest || is_empty) return;
  for (i64 c = 0; c < count; ++c) results[c] = results[c] / (T(down.count) * T(across.count));
}

// As a gather takes its indices.
ISOBIT_FN i64 image_at(i64 index, i64 images) {
  return max(min(index < 0 ? index + images : index, images - 1), i64(0));
}

}  // namespace isobit::math
