#pragma once

#include <algorithm>

#include "cpu/grid.hpp"

namespace isobit::cpu {

/// Numbers the tiles of an index space, the last index fastest.
class Tiling {
 public:
  Tiling(std::span<const Expr> extents, std::span<const std::int64_t> symbols)
      : rank_(static_cast<int>(extents.size())) {
    for (int i = 0; i < rank_; ++i) {
      tiles_[i] = extents_[i] = extents[i].evaluate(symbols);
      steps_[i] = 1;
    }
  }

  [[nodiscard]] std::int64_t extent(int index) const { return index < 0 ? 1 : extents_[index]; }

  /// Tiles take up to `most` values of an index. Returns how many they do take.
  std::int64_t cut(int index, std::int64_t most) {
    if (index < 0 || extents_[index] == 0) return 1;
    tiles_[index] = most >= extents_[index] ? 1 : ceil_div(extents_[index], most);
    return steps_[index] = std::min(most, extents_[index]);
  }

  [[nodiscard]] std::int64_t count() const {
    std::int64_t count = 1;
    for (int i = 0; i < rank_; ++i) count *= tiles_[i];
    return count;
  }

  [[nodiscard]] Tile start_of(std::int64_t number) const {
    Tile tile;
    for (int i = rank_ - 1; i >= 0 && number > 0; --i) {
      tile.index[i] = number % tiles_[i] * steps_[i];
      number /= tiles_[i];
    }
    return tile;
  }

  [[nodiscard]] std::int64_t length(const Tile& tile, int index) const {
    return index < 0 ? 1 : std::min(steps_[index], extents_[index] - tile.index[index]);
  }

 private:
  int rank_;
  /// Set up to the rank.
  Tile::Index extents_, steps_, tiles_;
};

}  // namespace isobit::cpu
