#pragma once

#include <optional>

#include "cpu/tile_program.hpp"
#include "ir/attention.hpp"

namespace isobit::cpu {

/// What attention knows of its keys besides their values. A tile here has a batch entry, queries as its rows and keys
/// as its columns.
/// The attribute, or the value that the run has computed.
float scale_of(const schedule::Attention& attention, const Tile& tile, const Invocation& invocation);

class AttentionMask {
 public:
  AttentionMask(const schedule::Attention& attention, const KernelOptions& options);

  [[nodiscard]] bool has_bias() const { return program_.has_value(); }
  [[nodiscard]] bool differs_among_queries() const { return differs_among_queries_; }

  /// The key from which the sums count.
  [[nodiscard]] std::int64_t first_key(const Tile& tile, const Invocation& invocation) const;
  /// The ir::SurveyFlags of a tile that is not empty.
  [[nodiscard]] unsigned survey(const Tile& tile, const Invocation& invocation) const;
  /// Writes a tile's bias in rows that are `stride` apart.
  void read(const Tile& tile, float* bias, std::int64_t stride, const Invocation& invocation, Worker& worker) const;

 private:
  const schedule::Attention& attention_;
  std::int64_t tile_size_;
  std::optional<TileProgram> program_;
  bool differs_among_queries_ = false;
};

}  // namespace isobit::cpu
