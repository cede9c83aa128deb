#include "ops/window.hpp"

#include "base/errors.hpp"
#include "ops/layout.hpp"

namespace isobit::ops {

std::vector<Sweep> unplaced_sweeps(const Window& window, std::size_t spatial_axes) {
  const auto entry = [&](const Ints& list, std::size_t axis, std::int64_t usual) {
    if (list.empty()) return usual;
    if (list.size() != spatial_axes)
      reject("the list {} does not have one entry for each of {} spatial axes", to_string(list), spatial_axes);
    return list[axis];
  };
  std::vector<Sweep> sweeps;
  sweeps.reserve(spatial_axes);
  for (std::size_t axis = 0; axis < spatial_axes; ++axis) {
    sweeps.push_back({.size = positive(entry(window.size, axis, 0), "a kernel's size"),
                      .stride = positive(entry(window.strides, axis, 1), "a stride"),
                      .dilation = positive(entry(window.dilations, axis, 1), "a dilation"),
                      .before = entry(window.before, axis, 0),
                      .after = entry(window.after, axis, 0),
                      .count = 0});
  }
  return sweeps;
}

std::vector<Sweep> sweeps_over(const Shape& space, const Window& window) {
  std::vector<Sweep> sweeps = unplaced_sweeps(window, space.size());
  for (std::size_t axis = 0; axis < space.size(); ++axis) {
    Sweep& sweep = sweeps[axis];
    if (window.padding == Padding::given) {
      const Expr room = space[axis] + sweep.before + sweep.after - sweep.extent();
      sweep.count = window.round_up
                        ? min(ceildiv(room, sweep.stride) + 1, ceildiv(space[axis] + sweep.before, sweep.stride))
                        : floordiv(room, sweep.stride) + 1;
    } else {
      sweep.count = ceildiv(space[axis], sweep.stride);
      const Expr total = max((sweep.count - 1) * sweep.stride + sweep.extent() - space[axis], 0);
      sweep.before = window.padding == Padding::same_upper ? floordiv(total, 2) : ceildiv(total, 2);
      sweep.after = total - sweep.before;
    }
  }
  return sweeps;
}

Shape counts_of(const std::vector<Sweep>& sweeps) {
  Shape counts;
  for (const Sweep& sweep : sweeps) counts.push_back(sweep.count);
  return counts;
}

Value unfold(Value x, const std::vector<Sweep>& sweeps, const Operand& fill) {
  Shape before{0, 0};
  Shape after{0, 0};
  for (const Sweep& sweep : sweeps) {
    const Expr& size = x.size(std::ssize(before));
    const Expr needed = (sweep.count - 1) * sweep.stride + sweep.extent() - sweep.before - size;
    const bool rounds_down =
        sweep.count == floordiv(size + sweep.before + sweep.after - sweep.extent(), sweep.stride) + 1;
    before.push_back(sweep.before);
    after.push_back(rounds_down ? sweep.after : max(needed, 0));
  }
  x = pad(x, before, after, fill);
  int axis = 2;
  for (const Sweep& sweep : sweeps) {
    x = x.sibling(x.builder().window(x.id(), axis, sweep.count, sweep.size, sweep.stride, sweep.dilation));
    axis += 2;
  }
  return x;
}

Ints tap_axes(std::size_t spatial_axes) {
  Ints axes;
  for (std::size_t axis = 0; axis < spatial_axes; ++axis) axes.push_back(static_cast<std::int64_t>(3 + 2 * axis));
  return axes;
}

}  // namespace isobit::ops
