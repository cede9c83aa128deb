#include "ops/open_convolution.hpp"

#include "ir/numerics.hpp"
#include "ops/convolution.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

/// Replaces `axis` of x by the positions of the windows along it, and their taps.
Value windows_along(Value x, int axis, const Expr& taps, const Sweep& sweep, Padding padding) {
  const Expr size = x.size(axis);
  const Expr extent = (taps - 1) * sweep.dilation + 1;
  const Expr needed = max((ceildiv(size, sweep.stride) - 1) * sweep.stride + extent - size, 0);
  const Expr total = padding == Padding::given ? sweep.before + sweep.after : needed;
  const Expr before = padding == Padding::given        ? sweep.before
                      : padding == Padding::same_upper ? floordiv(total, 2)
                                                       : ceildiv(total, 2);
  x.builder().require_nonnegative(taps - 1, "the filter is empty");
  x = pad_axis(x, axis, before, total - before, 0);
  const Expr count = floordiv(size + total - extent, sweep.stride) + 1;
  return x.sibling(x.builder().window(x.id(), axis, count, taps, sweep.stride, sweep.dilation));
}

/// 1 if docs/numerics.md has the terms run over channels before taps, and that makes a difference.
Expr cuts_patches(Value filter, const std::vector<Sweep>& sweeps, std::int64_t groups) {
  Expr misfit = max(filter.size(1) - ir::numerics_of(ir::kNumericsVersion).few_channels, 0);
  bool strides = false;
  for (int axis = 2; axis < filter.rank(); ++axis) {
    const Sweep& sweep = sweeps[axis - 2];
    if (sweep.dilation != 1) return 0;
    strides = strides || sweep.stride > 1;
    misfit = misfit + max(filter.size(axis) - sweep.stride, sweep.stride - filter.size(axis));
  }
  return groups == 1 && strides ? 1 - is_positive(misfit) : 0;
}

}  // namespace

Value open_conv(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups) {
  Builder& builder = x.builder();
  filter.expect_rank(3);
  x.expect_rank(filter.rank(), filter.rank());
  const int axes = x.rank() - 2;
  window.size.assign(axes, 1);
  const std::vector<Sweep> sweeps = unplaced_sweeps(window, axes);
  const Expr& channels = filter.size(1);
  const Expr taps = product(filter.sizes(2, filter.rank()));
  const Expr outputs = floordiv(filter.size(0), positive(groups, "the number of groups"));

  Value windows = reshape_axes(x, 1, 2, {groups, channels});
  Ints order{0, 1};
  Shape space;
  for (int i = 0; i < axes; ++i) {
    windows = windows_along(windows, 3 + 2 * i, filter.size(2 + i), sweeps[i], window.padding);
    order.push_back(3 + 2 * i);
    space.push_back(windows.size(3 + 2 * i));
  }
  for (int i = 0; i < axes; ++i) order.push_back(4 + 2 * i);
  order.push_back(2);
  Value rows = reshape(permute(windows, order), {x.size(0), groups, product(space), taps * channels});
  Value weights = reshape(move_axis(filter, 1, -1), {groups, outputs, taps * channels});
  if (const Expr by_channel = cuts_patches(filter, sweeps, groups); by_channel != 0) {
    const Value term = iota(builder, taps * channels);
    const Value source =
        select(full(builder, DType::boolean, {}, by_channel), term % taps * channels + term / taps, term);
    rows = take(rows, source, -1);
    weights = take(weights, source, -1);
  }
  const Value y = transpose(matmul(rows, transpose(weights)));
  return add_channel_bias(reshape(y, joined({x.size(0), filter.size(0)}, space)), bias);
}

}  // namespace isobit::ops
