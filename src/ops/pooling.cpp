#include "ops/pooling.hpp"

#include <algorithm>
#include <utility>

#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

std::vector<Sweep> sweeps_of(Value x, const Window& window) {
  x.expect_rank(3);
  return sweeps_over(x.sizes(2, x.rank()), window);
}

/// Combines each window, as `dtype`. A window of more than `most_at_once` takes one axis at a time from the last, which
/// is the order of a reduction anyway, and lets neighbouring windows share their rows.
Value combine_windows(Fn fn, Value x, const std::vector<Sweep>& sweeps, double fill, DType dtype, double most_at_once) {
  const Ints taps = tap_axes(sweeps.size());
  const auto combine = [&](const std::vector<Sweep>& chosen) {
    return squeeze(reduce(fn, unfold(x, chosen, fill), taps, dtype), taps);
  };
  double terms = 1;
  for (const Sweep& sweep : sweeps) terms *= static_cast<double>(sweep.size);
  if (terms <= most_at_once) return combine(sweeps);
  for (std::size_t axis = sweeps.size(); axis-- > 0;) {
    std::vector<Sweep> along_one;
    for (const Expr& size : x.sizes(2, x.rank())) along_one.push_back({1, 1, 1, 0, 0, size});
    along_one[axis] = sweeps[axis];
    x = combine(along_one);
  }
  return x;
}

/// How many elements each window averages.
Value window_counts(Value x, std::vector<Sweep> sweeps, bool count_padding) {
  Shape counted{1, 1};
  for (Sweep& sweep : sweeps) {
    counted.push_back(x.size(std::ssize(counted)));
    if (count_padding) counted.back() = counted.back() + std::exchange(sweep.before, 0) + std::exchange(sweep.after, 0);
  }
  return sum(unfold(full(x.builder(), DType::i64, counted, 1), sweeps, 0), tap_axes(sweeps.size()));
}

}  // namespace

Value max_pool(Value x, const Window& window) {
  constexpr double kMostAtOnce = 32;
  return combine_windows(Fn::max, x, sweeps_of(x, window), -kInfinity, x.dtype(), kMostAtOnce);
}

Value max_pool_positions(Value x, const Window& window, bool column_major) {
  const std::vector<Sweep> sweeps = sweeps_of(x, window);
  const Ints taps = tap_axes(sweeps.size());
  const Expr elements = product(x.shape());
  const Value values = unfold(x, sweeps, -kInfinity);
  Value wins = equal(values, reduce(Fn::max, values, taps));
  if (is_float(x.dtype())) wins = wins | map(Fn::is_nan, {values});
  const Value places = unfold(reshape(iota(x.builder(), elements), x.shape()), sweeps, elements);
  const Value first = squeeze(reduce(Fn::min, select(wins, places, elements), taps), taps);
  if (!column_major) return first;

  Ints reversed = axis_range(0, x.rank());
  std::reverse(reversed.begin() + 2, reversed.end());
  const Value renumbered = permute(reshape(iota(x.builder(), elements), permute(x, reversed).shape()), reversed);
  return gather(reshape(renumbered, {-1}), {first});
}

Value average_pool(Value x, const Window& window, bool count_padding) {
  const std::vector<Sweep> sweeps = sweeps_of(x, window);
  // The 7 × 7 at the end of a classifier has one window, and so nothing to share.
  constexpr double kMostAtOnce = 49;
  const Value total = combine_windows(Fn::add, x, sweeps, 0, compute_type(x.dtype()), kMostAtOnce);
  const bool padded =
      std::ranges::any_of(sweeps, [](const Sweep& sweep) { return sweep.before != 0 || sweep.after != 0; });
  // Both spellings divide the same sum by the same number.
  if (!window.round_up && (count_padding || !padded))
    return map(Fn::div, {total, product(to_shape(window.size))}, x.dtype());
  const Value counts = squeeze(window_counts(x, sweeps, count_padding), tap_axes(sweeps.size()));
  return map(Fn::div, {total, cast(counts, total.dtype())}, x.dtype());
}

Value norm_pool(Value x, const Window& window, std::int64_t p) {
  const Ints taps = tap_axes(window.size.size());
  return squeeze(norm(unfold(x, sweeps_of(x, window), 0), taps, p), taps);
}

Value unpool(Value x, Value positions, const Shape& shape) {
  return reshape(scatter(full(x.builder(), x.dtype(), {product(shape)}, 0), {positions}, x), shape);
}

}  // namespace isobit::ops
