// What can be told about attention's biases from the nodes that compute them.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "ir/builder.hpp"

namespace isobit::canonical {

/// A bias of this type masks its key if it is this low, or lower.
double masking_bias(DType dtype);

/// The masking values that a bias may hold. False only where that is certain.
struct Masking {
  bool infinite = false, finite = false;
};
Masking masking_of(const ir::Builder& b, ir::Id bias);

/// The same values as `id`, with a size of 1 on each axis along which they repeat. It is a tree of maps and their
/// broadcasts: all other views lie below the maps. Each leaf passes through `leaf`, if that is given.
ir::Id unrepeated(ir::Builder& b, ir::Id id, const std::function<ir::Id(ir::Id)>& leaf = {});

/// Whether a tensor, as a bias, differs both among queries and among keys.
bool spans_queries_and_keys(const ir::Node& node);

/// For each batch entry, the first key that its masks of keys leave visible, or a larger number than any key's. A mask
/// of keys is a part of a bias that comes from an input and is the same for all queries. Nothing if there is none.
std::optional<ir::Id> first_visible_key(ir::Builder& b, std::span<const ir::Id> biases);

}  // namespace isobit::canonical
