#include "ir/numerics.hpp"

#include <array>

namespace isobit::ir {
namespace {

constexpr AttentionOrder segmented(std::int64_t key_block, std::int64_t segment, bool totals_by_product) {
  return {.hides_masked_keys = true,
          .key_block = key_block,
          .segment = segment,
          .binary_weights = true,
          .totals_by_product = totals_by_product};
}

}  // namespace

const Numerics& numerics_of(int version) {
  // A released version never changes.
  static constexpr std::array<Numerics, kNumericsVersion> kVersions{{
      {},
      {.scans = {.group = kScanGroup},
       .narrow_attention = segmented(64, 2048, true),
       .attention = segmented(128, 2048, false),
       .wide_attention = segmented(64, 4096, false),
       .patches_may_be_padded = true},
  }};
  return kVersions.at(version - 1);
}

}  // namespace isobit::ir
