#include "cpu/attention_mask.hpp"

#include <algorithm>

namespace isobit::cpu {

using schedule::kColumnIndex;
using schedule::kRowIndex;

float scale_of(const schedule::Attention& attention, const Tile& tile, const Invocation& invocation) {
  if (!attention.open_scale) return static_cast<float>(attention.scale);
  const auto* scales = static_cast<const double*>(invocation.slots[attention.open_scale->slot]);
  return static_cast<float>(scales[attention.open_scale->offset.evaluate(invocation.symbols, tile.index)]);
}

AttentionMask::AttentionMask(const schedule::Attention& attention, const KernelOptions& options)
    : attention_(attention), tile_size_(options.tile_size) {
  if (!attention.bias) return;
  const schedule::Program& program = attention.bias->program;
  program_.emplace(*attention.bias, std::vector{static_cast<int>(program.size()) - 1},
                   TileAxes{kRowIndex, kColumnIndex}, options);
  differs_among_queries_ = (schedule::index_masks(*attention.bias)[program.back().operands[0]] >> kRowIndex & 1U) != 0;
}

std::int64_t AttentionMask::first_key(const Tile& tile, const Invocation& invocation) const {
  if (!attention_.first_key) return 0;
  const auto* keys = static_cast<const std::int64_t*>(invocation.slots[attention_.first_key->slot]);
  const std::int64_t first = keys[attention_.first_key->offset.evaluate(invocation.symbols, tile.index)];
  return first > 0 && first < attention_.keys.evaluate(invocation.symbols) ? first : 0;
}

unsigned AttentionMask::survey(const Tile& tile, const Invocation& invocation) const {
  if (!attention_.survey) return ir::kSomeVisible | (has_bias() ? ir::kSomeBiased : 0);
  const schedule::Operand& survey = *attention_.survey;
  const std::uint8_t* cells = static_cast<const std::uint8_t*>(invocation.slots[survey.slot]) +
                              survey.offset.evaluate(invocation.symbols, tile.index);
  const std::int64_t down = survey.strides[0].evaluate(invocation.symbols);
  const std::int64_t across = survey.strides[1].evaluate(invocation.symbols);
  const std::int64_t row = tile.index[kRowIndex];
  const std::int64_t key = tile.index[kColumnIndex];
  unsigned flags = 0;
  for (std::int64_t i = row / ir::kSurveyCell; i * ir::kSurveyCell < row + tile.rows; ++i) {
    for (std::int64_t j = key / ir::kSurveyCell; j * ir::kSurveyCell < key + tile.columns; ++j)
      flags |= cells[i * down + j * across];
  }
  return flags;
}

void AttentionMask::read(const Tile& tile, float* bias, std::int64_t stride, const Invocation& invocation,
                         Worker& worker) const {
  if (!program_) return;
  Tile part = tile;
  for (std::int64_t key = 0; key < tile.columns; key += part.columns) {
    part.index[kColumnIndex] = tile.index[kColumnIndex] + key;
    part.columns = std::min(tile.columns - key, tile_size_);
    for (std::int64_t row = 0; row < tile.rows; row += part.rows) {
      part.index[kRowIndex] = tile.index[kRowIndex] + row;
      part.rows = std::min(tile.rows - row, tile_size_ / part.columns);
      const Rows values = program_->run(part, invocation, worker, nullptr);
      for (std::int64_t i = 0; i < part.rows; ++i)
        std::copy_n(static_cast<const float*>(values.data) + i * values.stride, part.columns,
                    bias + (row + i) * stride + key);
    }
  }
}

}  // namespace isobit::cpu
