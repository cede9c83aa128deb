// What the variants of attention share.
#pragma once

#include "cuda/source.hpp"

namespace isobit::cuda {

/// The queries and the columns of the result that a block takes at a time.
struct AttentionTile {
  int rows;
  std::int64_t width;
};

/// Whether the keys may be more than one segment.
bool has_segments(const schedule::Attention& attention);

/// Adds what every template of attention asks of its Problem: the order of the sums, the operands, the mask and the
/// epilogue.
void add_attention(Source& source, const AttentionTile& tile);

/// The part of that which decides the weights.
void add_softmax(Source& source, const schedule::Attention& attention);

}  // namespace isobit::cuda
