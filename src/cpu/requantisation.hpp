#pragma once

#include <optional>

#include "cpu/grid.hpp"
#include "cpu/kernel.hpp"
#include "cpu/narrow_products.hpp"

namespace isobit::cpu {

/// The program after an integer product, where it has a form that Requantising describes. Most layers of a quantised
/// network do, and their sums then never leave the first-level cache as floats.
class Requantisation {
 public:
  /// Nothing for any other program, or unless the columns are a multiple of `width`.
  static std::optional<Requantisation> find(const schedule::Kernel& kernel, std::int64_t width);

  /// For the panel whose first element is the tile's.
  [[nodiscard]] Requantising at(const Tile& panel, const Invocation& invocation) const;

 private:
  /// Memory whose columns are adjacent.
  struct Operand {
    int slot;
    Grid offset;
  };

  Requantising constants_{};
  std::optional<Operand> scale_, shift_, skip_, codes_;
};

}  // namespace isobit::cpu
