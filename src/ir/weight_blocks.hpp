// A matmul whose weights stay quantised in blocks.
//
// Its inputs are a[…, k], codes[k * bits / 8, n] as uint8, and scales[k / length, n] and zeros[k / length, n] in the
// type of a. Of two 4-bit codes the earlier lies in the low half of its byte. Zero points are whole numbers in the
// range of the codes. It has the bits of a matmul with the weights (code - zero) * scale, each rounded once to that
// type.
#pragma once

#include "ir/builder.hpp"

namespace isobit::ir {

/// Every block's length is a multiple of it.
constexpr std::int64_t kShortestWeightBlock = 16;

inline bool has_weight_blocks(const Node& node) { return node.op == Op::matmul && node.inputs.size() > 2; }

struct WeightBlocks {
  std::int64_t bits, length;
};

template <class Nodes>
WeightBlocks weight_blocks_of(const Nodes& nodes, const Node& matmul) {
  const auto rows = [&](int input) { return nodes[matmul.inputs[input]].shape.rbegin()[1].bounds().high; };
  const std::int64_t terms = nodes[matmul.inputs[0]].shape.back().bounds().high;
  return {8 * rows(1) / terms, terms / rows(2)};
}

/// `matmul` with its weights replaced. codes[k, n] are whole numbers below 2^bits, of any float type.
Node with_weight_blocks(Builder& b, Node matmul, Id codes, int bits, Id scales, Id zeros);

/// The same product with two inputs.
Node without_weight_blocks(Builder& b, Node matmul);

}  // namespace isobit::ir
