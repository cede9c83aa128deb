// The rows of a product's input are reached through a table of pointers, so nothing is repacked.
#pragma once

#include <array>

#include "cpu/grid.hpp"
#include "cpu/kernel.hpp"

namespace isobit::cpu {

/// What each tap of each row of a block reads.
struct PixelTable {
  /// [tap][position], and kMostTileRows more. A tap in the padding reads zeros, or is null if it may be skipped.
  const void* const* pixels;
  /// The block's row at each position; null if they are in order.
  const std::int64_t* order;
  /// As in ProductWork.
  const std::int64_t* group_ends;
};

/// As in ProductWork. The rows of such a product are in order, and each line of the output is a group.
std::int64_t sliding_taps_of(const schedule::Contraction& product);

/// A contraction's input in one run.
class Pixels {
 public:
  /// Rows whose taps fall into the padding in the same way are brought together. If `least_group` is not 0, a group
  /// of that many rows skips those taps.
  Pixels(const schedule::Kernel& kernel, const Invocation& invocation, std::int64_t least_group);

  /// The table lasts until the worker's next one.
  [[nodiscard]] PixelTable locate(const Tile& block, Worker& worker) const;

  /// The share of a float32 input that is not zero, estimated from a few of its pixels.
  [[nodiscard]] double density(std::int64_t batch, std::int64_t images) const;

 private:
  using Sizes = std::array<std::int64_t, ir::kHighestRank>;
  /// Adjacent rows of one line of the output, whose taps fall into the padding alike. Those with equal `kind` do too.
  struct Piece {
    std::int64_t kind, row, count, offset;
  };
  /// Where the first tap of a row lies.
  struct Corner {
    std::int64_t image;
    Sizes position;
  };
  struct Writer;

  [[nodiscard]] Corner corner_of(std::int64_t row) const;
  [[nodiscard]] std::int64_t kind_along(int axis, std::int64_t position) const;
  [[nodiscard]] bool is_inside(int axis, std::int64_t position) const;
  void write_lines(const Tile& block, const char* memory, const void* zeros, const void** table,
                   std::int64_t* ends) const;
  [[nodiscard]] std::span<Piece> cut_into_pieces(const Tile& block, Piece* pieces) const;

  const schedule::Contraction& product_;
  const Invocation& invocation_;
  std::int64_t least_group_, size_, row_bytes_, image_stride_;
  int last_;
  /// Set up to `last_`. Clearing the rest would take longer than a small product.
  Sizes in_space_, out_space_, padding_, strides_;
};

}  // namespace isobit::cpu
