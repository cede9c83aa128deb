// A float32 product that skips the zeros of its input, of which a ReLU leaves half or more. Zero times a finite weight
// changes no sum but for the sign of a zero, which the sum's last step drops. So the bits are those of the dense
// product.
#pragma once

#include "cpu/isa.hpp"

namespace isobit::cpu {

/// The sums of kColumns columns, which are whole panels of float32 weights. Each row in turn takes a *slice* of
/// adjacent channels, whose weights stay in the first-level cache for all the rows.
struct SparseProduct {
  static constexpr std::int64_t kColumns = 64, kLongestSlice = 64;
  /// A panel's width is a multiple of this.
  static constexpr std::int64_t kStrip = 16;

  /// Its `b` is the first panel, and any entry of its table may be null. Its `result` gets [panel][row][column].
  const ProductBlock& block;
  /// As in ir::SumOrder.
  std::int64_t chain_length;
  /// Room for the block's rows of kColumns.
  float* chains;
};

/// It exists on x86-64.
void multiply_sparse_avx2(const SparseProduct& product);

}  // namespace isobit::cpu
