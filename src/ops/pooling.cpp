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
  const Ints taps = tap_axes(window.size.size());
  return squeeze(reduce(Fn::max, unfold(x, sweeps_of(x, window), -kInfinity), taps), taps);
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
  const Ints taps = tap_axes(sweeps.size());
  const Value windows = unfold(x, sweeps, 0);
  const bool padded =
      std::ranges::any_of(sweeps, [](const Sweep& sweep) { return sweep.before != 0 || sweep.after != 0; });
  // Both spellings divide the same sum by the same number.
  if (!window.round_up && (count_padding || !padded)) return squeeze(mean(windows, taps), taps);
  const Value total = reduce(Fn::add, windows, taps, compute_type(x.dtype()));
  return squeeze(map(Fn::div, {total, cast(window_counts(x, sweeps, count_padding), total.dtype())}, x.dtype()), taps);
}

Value norm_pool(Value x, const Window& window, std::int64_t p) {
  const Ints taps = tap_axes(window.size.size());
  return squeeze(norm(unfold(x, sweeps_of(x, window), 0), taps, p), taps);
}

Value unpool(Value x, Value positions, const Shape& shape) {
  return reshape(scatter(full(x.builder(), x.dtype(), {product(shape)}, 0), {positions}, x), shape);
}

}  // namespace isobit::ops
