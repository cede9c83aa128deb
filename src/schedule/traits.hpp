#pragma once

#include <cstdint>

#include "base/expr.hpp"
#include "base/tensor.hpp"
#include "ir/numerics.hpp"

namespace isobit::schedule {

/// Packed rows come in groups of this many. Row 8j + 2q + e of a group holds column 8q + 2j + e of the result, so
/// that the accumulators which a tensor core hands to one thread are eight adjacent columns.
constexpr std::int64_t kRowGroup = 32;

/// The CPU multiplies this many adjacent integers at once.
constexpr std::int64_t kIntegerGroup = 4;

/// The terms that one instruction of a tensor core takes.
inline std::int64_t instruction_depth(DType operands) {
  return ir::kTensorCoreBytes / static_cast<std::int64_t>(size_of(operands));
}

/// How a back end wants the operands of products and attention.
///
/// The operands of an FMA sum are widened to float32; those of other sums keep their type. On real
/// `tensor_cores` their rows are aligned to 16 bytes, and b is packed as rows:
///   [batch][column, padded to kRowGroup][tap][channel, padded to instruction_depth].
/// Every other b is packed as panels: [batch][column / width][tap][channel][column % width].
/// Those of an exact sum end in [channel / kIntegerGroup][column % width][channel % kIntegerGroup].
struct Traits {
  bool tensor_cores;
  /// The widest panel.
  std::int64_t panel_width;
  /// If not 0, a fixed number of columns is shared evenly among its panels, in vectors of this many.
  std::int64_t panel_lanes = 0;
  /// Whether a depthwise convolution is a product of one group, rather than an unrolled program.
  bool depthwise_products = false;
  /// Whether one kernel may reduce several axes by padding the inner ones to powers of two.
  bool pads_reductions = true;
  /// Whether attention by FMA is always one kernel. Otherwise short ones are faster spelt out.
  bool float32_attention = false;
  /// Whether each row of attention's q, k and v must take whole vectors of 16 bytes, filled up with zeros.
  bool aligns_heads = false;
  /// Whether threads cannot all wait for each other within a kernel. Long scans, sorts and transforms then take several
  /// kernels, and a scatter gets its updates sorted by one index that is not negative.
  bool works_in_stages = false;
  /// Whether the packed operand of an FMA sum has 16 bits where those hold it exactly. Not if it is depthwise or thin.
  bool half_weights = false;
  /// Whether a scan takes its rows interleaved, as they lie when it runs along an outer axis.
  bool interleaved_scans = false;
  /// Whether a store may have a computed offset. An update is then a pointwise kernel, whose rows must all differ.
  bool indexed_stores = false;
  /// Whether suppression reads its scores where they lie, which for a detector is box by box.
  bool strided_scores = false;

  /// Such a panel is not filled up to a vector.
  [[nodiscard]] bool is_thin(const Expr& columns) const {
    return columns.constant().value_or(0) > 0 && columns.bounds().high <= panel_lanes / 4;
  }

  [[nodiscard]] std::int64_t panel_width_for(const Expr& columns, bool is_exact = false) const {
    const std::int64_t count = columns.constant().value_or(0);
    if (panel_lanes == 0 || count == 0) return panel_width;
    if (is_thin(columns) && !is_exact) return count;
    return round_up(ceil_div(count, ceil_div(count, panel_width)), panel_lanes);
  }
};

}  // namespace isobit::schedule
