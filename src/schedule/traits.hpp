#pragma once

#include <cstdint>

namespace isobit::schedule {

/// Tensor cores add this many products at once. Each tap's channels are padded to a multiple of it.
constexpr std::int64_t kTensorCoreBlock = 16;
/// An FMA sum is cut into chains of this many products, whose totals are added in ascending order.
constexpr std::int64_t kChainLength = 256;
/// Attention takes this many keys at a time.
constexpr std::int64_t kKeyBlock = 64;

/// Packed rows come in groups of this many. Row 8j + 2q + e of a group holds column 8q + 2j + e of the result, so
/// that the accumulators which a tensor core hands to one thread are eight adjacent columns.
constexpr std::int64_t kRowGroup = 32;

/// How a back end wants the operands of products and attention.
///
/// The operands of an FMA sum are widened to float32; those of a tensor-core sum keep their 16 bits. On real
/// `tensor_cores` their rows are aligned to 16 bytes, and b is packed as rows:
///   [batch][column, padded to kRowGroup][tap][channel, padded to kTensorCoreBlock].
/// Every other b is packed as panels: [batch][column / panel_width][tap][channel][column % panel_width].
struct Traits {
  bool tensor_cores;
  std::int64_t panel_width;
};

}  // namespace isobit::schedule
