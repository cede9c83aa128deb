// The float32 product: a tile of accumulators in registers, with vectors along the columns.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/vector.hpp"
#include "schedule/traits.hpp"

namespace isobit::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs a copy of its own

constexpr int kTileRows = 6;
constexpr std::int64_t kPanelWidth = std::int64_t{kLanes} * kVectorsPerPanel;

/// One chain of one tile.
struct Chain {
  std::int64_t row, tap, channel, length;
  const float* b;
  bool first;
  /// One cache line from here on is fetched per step: weights that a later chain needs.
  const char* upcoming;
};

template <int kRows, int kVectors>
void multiply_tile(const ProductBlock& block, const Chain& chain) {
  Vector sums[kRows][kVectors] = {};
  const float* b = chain.b;
  const char* upcoming = chain.upcoming;
  std::int64_t channel = chain.channel;
  for (std::int64_t tap = chain.tap, left = chain.length; left > 0; ++tap, channel = 0) {
    const float* a[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) a[r] = static_cast<const float*>(block.a[tap * block.rows + chain.row + r]);
    const std::int64_t end = channel + left < block.channels ? channel + left : block.channels;
    left -= end - channel;
    for (; channel < end; ++channel, b += kPanelWidth, upcoming += 64) {
      __builtin_prefetch(upcoming, 0, 2);
      Vector weights[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) weights[v] = reinterpret_cast<const Vector*>(b)[v];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(a[r][channel], weights[v], sums[r][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    auto* total = reinterpret_cast<Vector*>(block.result + (chain.row + r) * block.result_stride);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) total[v] = (chain.first ? Vector{} : total[v]) + sums[r][v];
  }
}

template <int kRows = kTileRows, int kVectors = kVectorsPerPanel>
void multiply_smallest_tile(const ProductBlock& block, const Chain& chain, std::int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_smallest_tile<kRows - 1, kVectors>(block, chain, rows);
  }
  if constexpr (kVectors > 1) {
    if (block.columns <= std::int64_t{kVectors - 1} * kLanes)
      return multiply_smallest_tile<kRows, kVectors - 1>(block, chain, rows);
  }
  multiply_tile<kRows, kVectors>(block, chain);
}

inline void multiply(const ProductBlock& block) {
  constexpr std::int64_t kLength = schedule::kChainLength;
  const std::int64_t depth = block.taps * block.channels;
  const std::int64_t tiles = (block.rows + kTileRows - 1) / kTileRows;
  // Chains outermost: the weights of one stay in cache for all the rows.
  for (std::int64_t k = 0; k == 0 || k < depth; k += kLength) {
    const float* b = static_cast<const float*>(block.b) + k * kPanelWidth;
    Chain chain{.row = 0,
                .tap = k == 0 ? 0 : k / block.channels,
                .channel = k == 0 ? 0 : k % block.channels,
                .length = depth - k < kLength ? depth - k : kLength,
                .b = b,
                .first = k == 0,
                .upcoming = nullptr};
    for (std::int64_t tile = 0; tile < tiles; ++tile) {
      // Even tiles, since one with a single row runs at half speed.
      const std::int64_t rows = (block.rows - chain.row + tiles - tile - 1) / (tiles - tile);
      const std::int64_t share = tile < kPanelWidth / 16 ? tile : 0;
      chain.upcoming = reinterpret_cast<const char*>(b + chain.length * kPanelWidth) + share * chain.length * 64;
      multiply_smallest_tile(block, chain, rows);
      chain.row += rows;
    }
  }
}

}  // namespace
}  // namespace isobit::cpu
