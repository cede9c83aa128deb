// The sliding windows of convolutions and pooling, over tensors of the form [batch, channels, space…].
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// The `same` kinds pad until the output has ceil(size / stride) positions; the odd element goes after or before.
enum class Padding : std::uint8_t { given, same_upper, same_lower };

/// Each list has one entry per spatial axis. An empty one stands for strides and dilations of 1, or no padding.
struct Window {
  Ints size{}, strides{}, dilations{}, before{}, after{};
  Padding padding = Padding::given;
  /// Keeps a last window that overhangs the padding, if it starts before the input's end.
  bool round_up = false;
};

/// A window along one axis of a given input.
struct Sweep {
  std::int64_t size, stride, dilation;
  Expr before, after;
  Expr count;  // of positions

  [[nodiscard]] Expr extent() const { return Expr(size - 1) * dilation + 1; }
};

/// The window's attributes, checked, with its given padding and no count.
std::vector<Sweep> unplaced_sweeps(const Window& window, std::size_t spatial_axes);
std::vector<Sweep> sweeps_over(const Shape& space, const Window& window);
Shape counts_of(const std::vector<Sweep>& sweeps);

/// The view [batch, channels, count₀, size₀, count₁, size₁, …] of x, with `fill` outside it.
Value unfold(Value x, const std::vector<Sweep>& sweeps, const Operand& fill);
/// The axes of an unfolded tensor that run inside a window.
Ints tap_axes(std::size_t spatial_axes);

}  // namespace isobit::ops
