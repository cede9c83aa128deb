// Weights in blocks stay so where a kernel gains by reading fewer bytes. Elsewhere they are expanded.
//
// For that kernel, columns come in groups of 8 and terms in chunks of 64, and both are padded with zeros:
//   codes       [group][chunk][column][pair of terms, modulo 4][that pair's place among 8][its 1 or 2 bytes]
//   parameters  [group][block][column][scale, zero]
// So a thread finds side by side the codes that tensor cores want from it.
#pragma once

#include "ir/builder.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {

constexpr std::int64_t kBlockColumns = 8, kBlockChunk = 64;
/// The terms of one stage of that kernel. The length of a block must divide it.
constexpr std::int64_t kBlockStage = 256;

/// The expansion is left to be computed when the weights are packed, so that the host never holds it whole.
ir::Graph expand_weight_blocks(ir::Graph graph, const Traits& traits);

/// Stores the weights of a matmul as above. Its inputs become views of them, with a batch axis.
void pack_weight_blocks(ir::Builder& b, ir::Node& matmul);

}  // namespace isobit::schedule
