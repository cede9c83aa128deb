#include "ops/convolution.hpp"

#include "base/errors.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

Value convolve_by_sums(Value x, Value filter, const std::vector<Sweep>& sweeps, std::int64_t groups) {
  x.builder().require_equal(x.size(1), filter.size(1) * groups,
                            "the channel counts of the input and the filter differ");
  const Value patches = reshape_axes(unfold(x, sweeps, 0), 1, 2, {groups, 1, filter.size(1)});
  Shape weights{groups, floordiv(filter.size(0), groups), filter.size(1)};
  Ints summed{3};
  for (const Sweep& sweep : sweeps) {
    weights.insert(weights.end(), {1, sweep.size});
    summed.push_back(std::ssize(weights));
  }
  return reshape(sum(patches * reshape(filter, weights), summed),
                 joined({x.size(0), filter.size(0)}, counts_of(sweeps)));
}

Value convolve(Value x, Value filter, const std::vector<Sweep>& sweeps, std::int64_t groups) {
  positive(groups, "the number of groups");
  if (compute_type(x.dtype()) != DType::f32) return convolve_by_sums(x, filter, sweeps, groups);
  if (!static_sizes(filter.shape())) {
    fail("the filter has the open shape {}. Build with shapes that fix it.",
         to_string(filter.shape(), x.builder().symbols()));
  }
  ir::ConvGeometry geometry{.strides = {}, .dilations = {}, .padding = {}, .groups = groups};
  for (const Sweep& sweep : sweeps) {
    x = pad_axis(x, 2 + std::ssize(geometry.padding), min(sweep.before, 0), 0, 0);
    geometry.strides.push_back(sweep.stride);
    geometry.dilations.push_back(sweep.dilation);
    geometry.padding.push_back(max(sweep.before, 0));
  }
  const ir::Id y =
      x.builder().conv(move_axis(x, 1, -1).id(), move_axis(filter, 1, -1).id(), geometry, counts_of(sweeps));
  return move_axis(x.sibling(y), -1, 1);
}

/// Puts stride - 1 zeros after each element.
Value spread(Value x, int axis, std::int64_t stride) {
  return reshape_axes(pad_axis(unsqueeze(x, {axis + 1}), axis + 1, 0, stride - 1, 0), axis, axis + 2, {-1});
}

/// The sweeps of the convolution that this one transposes, but with the size of this one's output as their count.
std::vector<Sweep> transposed_sweeps(const Shape& space, const Window& window, const TransposedSize& size) {
  std::vector<Sweep> sweeps = unplaced_sweeps(window, space.size());
  for (const Ints* list : {&size.extra, &size.space}) {
    if (!list->empty() && list->size() != space.size())
      reject("the list {} does not have one entry per spatial axis", to_string(*list));
  }
  for (std::size_t axis = 0; axis < space.size(); ++axis) {
    Sweep& sweep = sweeps[axis];
    const Expr whole = (space[axis] - 1) * sweep.stride + sweep.extent() + (size.extra.empty() ? 0 : size.extra[axis]);
    sweep.count = whole - sweep.before - sweep.after;
    if (size.space.empty() && window.padding == Padding::given) continue;
    sweep.count = size.space.empty() ? space[axis] * sweep.stride : size.space[axis];
    const Expr total = max(whole - sweep.count, 0);
    sweep.before = window.padding == Padding::same_upper ? floordiv(total, 2) : ceildiv(total, 2);
  }
  return sweeps;
}

}  // namespace

Ints taps_of(Value filter) {
  filter.expect_rank(3);
  Ints taps;
  for (int axis = 2; axis < filter.rank(); ++axis) taps.push_back(filter.fixed_size(axis));
  return taps;
}

Value add_channel_bias(Value x, const OptionalValue& bias) {
  return bias ? x + reshape(*bias, joined({x.size(1)}, Shape(x.rank() - 2, 1))) : x;
}

Value conv(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups) {
  window.size = taps_of(filter);
  x.expect_rank(filter.rank(), filter.rank());
  return add_channel_bias(convolve(x, filter, sweeps_over(x.sizes(2, x.rank()), window), groups), bias);
}

Value conv_transpose(Value x, Value filter, const OptionalValue& bias, Window window, std::int64_t groups,
                     const TransposedSize& size) {
  window.size = taps_of(filter);
  x.expect_rank(filter.rank(), filter.rank());
  const std::vector<Sweep> outputs = transposed_sweeps(x.sizes(2, x.rank()), window, size);
  filter = move_axis(reshape_axes(filter, 0, 1, {positive(groups, "the number of groups"), -1}), 2, 1);
  const Expr filters = filter.size(1);
  filter = reshape_axes(filter, 0, 1, {groups, 1});

  // Where the stride divides the filter, each phase of the output has a filter of its own, and no zero is multiplied.
  // A group's channels become [phases, filters], so a pixel's results stay adjacent. On other axes the input is spread
  // out with zeros.
  std::vector<Sweep> sweeps;
  Ints phases;
  for (const Sweep& out : outputs) {
    const int taps = 4 + static_cast<int>(sweeps.size());
    const std::int64_t count = phases.emplace_back(out.dilation == 1 && out.size % out.stride == 0 ? out.stride : 1);
    x = spread(x, taps - 2, out.stride / count);
    filter = move_axis(reshape_axes(filter, taps, taps + 1, {-1, count}), taps + 1, 2);
    filter = flip(reshape_axes(filter, 1, 3, {-1}), taps);
    const Expr first = floordiv(out.before, count);
    Sweep& sweep = sweeps.emplace_back(
        Sweep{out.size / count, 1, out.dilation, 0, 0, ceildiv(out.before + out.count, count) - first});
    sweep.before = sweep.extent() - 1 - first;
  }
  const Shape channels = filter.sizes(0, 3);
  Value y = convolve(x, reshape_axes(filter, 0, 3, {-1}), sweeps, groups);
  if (bias) y = add_channel_bias(y, reshape(expand(reshape(*bias, {groups, 1, filters}), channels), {-1}));
  y = reshape_axes(y, 1, 2, channels);
  for (int axis = y.rank() - 1; axis >= 4; --axis) {
    const Sweep& out = outputs[axis - 4];
    y = move_axis(reshape_axes(y, 2, 3, {-1, phases[axis - 4]}), 3, axis + 1);
    y = narrow(reshape_axes(y, axis, axis + 2, {-1}), axis, mod(out.before, phases[axis - 4]), out.count);
  }
  return reshape_axes(y, 1, 4, {-1});
}

Value fold_columns(Value columns, const Shape& space, const Window& window) {
  columns.expect_rank(3, 3);
  const std::vector<Sweep> sweeps = sweeps_over(space, window);
  const int axes = static_cast<int>(space.size());
  return rounded_once(columns, [&](Value x) {
    x = reshape_axes(reshape_axes(x, 2, 3, counts_of(sweeps)), 1, 2, joined({-1}, to_shape(window.size)));
    // Each turn joins the first axis of taps with its axis of positions. Padding each row and reading the whole with
    // shorter rows moves tap t by t * dilation.
    for (int i = 0; i < axes; ++i) {
      const Sweep& sweep = sweeps[i];
      const int place = 2 + axes;
      const Expr row = sweep.count * sweep.stride + sweep.extent() - 1;
      x = move_axis(spread(x, place, sweep.stride), 2, place - 1);
      x = reshape_axes(pad_axis(x, place, 0, sweep.extent() - 1 + sweep.dilation, 0), place - 1, place + 1, {-1});
      x = reshape_axes(narrow(x, place - 1, 0, row * sweep.size), place - 1, place, {sweep.size, row});
      x = pad_axis(squeeze(sum(x, {place - 1}), {place - 1}), place - 1, -sweep.before, space[i] + sweep.before - row,
                   0);
    }
    return x;
  });
}

CausalConv causal_conv(Value x, Value filter, const OptionalValue& bias, const OptionalValue& state,
                       std::int64_t dilation) {
  x.expect_rank(3, 3);
  const Expr history = (filter.size(2) - 1) * dilation;
  if (state) x.builder().require_equal(state->size(2), history, "the state does not have the filter's reach");
  const Value whole = state ? concat({*state, x}, 2) : pad_axis(x, 2, history, 0, 0);
  return {conv(whole, filter, bias, {.dilations = {dilation}}, filter.fixed_size(0)),
          narrow(whole, 2, x.size(2), history)};
}

}  // namespace isobit::ops
