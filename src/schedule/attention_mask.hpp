// Turns attention's biases into what its kernels take. Nothing here has the size of queries times keys, unless the
// model gives a tensor of that size.
#pragma once

#include <optional>
#include <span>

#include "ir/builder.hpp"

namespace isobit::schedule {

/// Both have a size of 1 on the axes along which they repeat.
struct AttentionMask {
  /// A tree of maps, which the kernel computes as it goes.
  ir::Id bias;
  /// Whether a bias of -inf hides its key. Every key that must be hidden then has that bias.
  bool hides = false;
  /// As in ir::AttentionInputs.
  std::optional<ir::Id> survey{};
};

/// `terms` are the attention's biases in the form of canonical::unrepeated. There is at least one.
AttentionMask plan_mask(ir::Builder& b, const ir::Node& attention, std::span<const ir::Id> terms);

}  // namespace isobit::schedule
