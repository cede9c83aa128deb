#include "cpu/pixel_table.hpp"

#include <algorithm>
#include <cstring>

namespace isobit::cpu {

using schedule::kRowIndex;

std::int64_t sliding_taps_of(const schedule::Contraction& product) {
  const bool slides = product.depthwise && product.channels == 1 && !product.taps.empty() && product.taps.back() > 1 &&
                      product.strides.back() == 1 && product.dilations.back() == 1 &&
                      product.tap_count() <= product.order.chain_length;
  return slides ? product.taps.back() : 0;
}

Pixels::Pixels(const schedule::Kernel& kernel, const Invocation& invocation, std::int64_t least_group)
    : product_(kernel.as<schedule::Contraction>()),
      invocation_(invocation),
      least_group_(least_group),
      size_(static_cast<std::int64_t>(size_of(product_.dtype))),
      row_bytes_((product_.depthwise ? kernel.extents.back() : product_.channels).evaluate(invocation.symbols) * size_),
      image_stride_(product_.a.strides[0].evaluate(invocation.symbols) * size_),
      last_(static_cast<int>(product_.taps.size()) - 1) {
  for (int axis = 0; axis <= last_; ++axis) {
    in_space_[axis] = product_.in_space[axis].evaluate(invocation.symbols);
    out_space_[axis] = product_.out_space[axis].evaluate(invocation.symbols);
    padding_[axis] = product_.padding[axis].evaluate(invocation.symbols);
    strides_[axis] = product_.a.strides[axis + 1].evaluate(invocation.symbols) * size_;
  }
}

Pixels::Corner Pixels::corner_of(std::int64_t row) const {
  Corner corner;
  for (int axis = last_; axis >= 0; row /= out_space_[axis--])
    corner.position[axis] = row % out_space_[axis] * product_.strides[axis] - padding_[axis];
  corner.image = row;
  return corner;
}

bool Pixels::is_inside(int axis, std::int64_t position) const {
  return position >= 0 && position + (product_.taps[axis] - 1) * product_.dilations[axis] < in_space_[axis];
}

/// The taps before the start of the input plus those before its end. Both only fall as the position grows, so their
/// sum tells them both.
std::int64_t Pixels::kind_along(int axis, std::int64_t position) const {
  if (is_inside(axis, position)) return product_.taps[axis];
  const auto taps_before = [&](std::int64_t limit) {
    return std::min(ceil_div(std::max<std::int64_t>(limit - position, 0), product_.dilations[axis]),
                    product_.taps[axis]);
  };
  return taps_before(0) + taps_before(in_space_[axis]);
}

std::span<Pixels::Piece> Pixels::cut_into_pieces(const Tile& block, Piece* pieces) const {
  Piece* next = pieces;
  const std::int64_t stride = product_.strides[last_];
  const std::int64_t reach = (product_.taps[last_] - 1) * product_.dilations[last_];
  for (std::int64_t row = 0; row < block.rows;) {
    const std::int64_t number = block.index[kRowIndex] + row;
    const std::int64_t end = std::min(block.rows, row + out_space_[last_] - number % out_space_[last_]);
    const Corner corner = corner_of(number);
    std::int64_t kind = 0;
    std::int64_t offset = corner.image * image_stride_;
    for (int axis = 0; axis < last_; ++axis) {
      kind = (kind + kind_along(axis, corner.position[axis])) * (2 * product_.taps[axis + 1] + 1);
      offset += corner.position[axis] * strides_[axis];
    }
    for (std::int64_t x = corner.position[last_]; row < end;) {
      const std::int64_t count =
          is_inside(last_, x) ? std::min(end - row, ceil_div(in_space_[last_] - reach - x, stride)) : 1;
      *next++ = {kind + kind_along(last_, x), row, count, offset + x * strides_[last_]};
      row += count;
      x += count * stride;
    }
  }
  return {pieces, next};
}

void Pixels::write_lines(const Tile& block, const char* memory, const void* zeros, const void** table,
                         std::int64_t* ends) const {
  const std::int64_t width = product_.taps[last_], lines = product_.tap_count() / width, step = strides_[last_];
  for (std::int64_t row = 0; row < block.rows; row = *ends++) {
    const std::int64_t number = block.index[kRowIndex] + row;
    const std::int64_t count = std::min(block.rows - row, out_space_[last_] - number % out_space_[last_]);
    const Corner corner = corner_of(number);
    *ends = row + count;
    Sizes tap;
    std::fill_n(tap.begin(), last_, 0);
    for (std::int64_t line = 0; line < lines; ++line) {
      std::int64_t offset = corner.image * image_stride_;
      bool inside = true;
      for (int axis = 0; axis < last_; ++axis) {
        const std::int64_t position = corner.position[axis] + tap[axis] * product_.dilations[axis];
        inside = inside && position >= 0 && position < in_space_[axis];
        offset += position * strides_[axis];
      }
      const std::uint64_t length = inside ? in_space_[last_] : 0;
      for (std::int64_t shift = 0; shift < width; ++shift) {
        const void** entries = table + (line * width + shift) * block.rows + row;
        for (std::int64_t i = 0, x = corner.position[last_] + shift; i < count; ++i, ++x)
          entries[i] = static_cast<std::uint64_t>(x) < length ? memory + (offset + x * step) : zeros;
      }
      for (int axis = last_ - 1; axis >= 0 && ++tap[axis] == product_.taps[axis]; --axis) tap[axis] = 0;
    }
  }
}

/// Fills a table, one kind of rows at a time.
struct Pixels::Writer {
  const Pixels& input;
  const Tile& block;
  const char* memory;
  const void** table;
  std::int64_t* order;
  std::int64_t* offsets;
  std::int64_t filled = 0;

  /// `padding` is what a tap outside the input reads.
  void append(std::span<const Piece> pieces, const void* padding) {
    const schedule::Contraction& product = input.product_;
    const std::int64_t first = filled;
    const std::int64_t step = product.strides[input.last_] * input.strides_[input.last_];
    std::int64_t end = first;
    for (const auto [kind, row, count, offset] : pieces) {
      for (std::int64_t i = 0; i < count; ++i, ++end) {
        order[end] = row + i;
        offsets[end] = offset + i * step;
      }
    }
    filled = end;
    const Corner corner = input.corner_of(block.index[kRowIndex] + pieces[0].row);
    Sizes tap;
    std::fill_n(tap.begin(), input.last_ + 1, 0);
    for (std::int64_t number = 0, taps = product.tap_count(); number < taps; ++number) {
      std::int64_t shift = 0;
      bool inside = true;
      for (int axis = 0; axis <= input.last_; ++axis) {
        const std::int64_t distance = tap[axis] * product.dilations[axis];
        const std::int64_t position = corner.position[axis] + distance;
        inside = inside && position >= 0 && position < input.in_space_[axis];
        shift += distance * input.strides_[axis];
      }
      const void** entries = table + number * block.rows;
      if (inside) {
        std::transform(offsets + first, offsets + end, entries + first,
                       [base = memory, shift](std::int64_t offset) { return base + (offset + shift); });
      } else {
        std::fill(entries + first, entries + end, padding);
      }
      for (int axis = input.last_; axis >= 0 && ++tap[axis] == product.taps[axis]; --axis) tap[axis] = 0;
    }
  }
};

PixelTable Pixels::locate(const Tile& block, Worker& worker) const {
  const std::int64_t entries = product_.tap_count() * block.rows;
  const auto** table = worker.pointers.get<const void*>(entries + kMostTileRows);
  auto* ends = worker.pieces.get<std::int64_t>(block.rows * (3 + sizeof(Piece) / sizeof(std::int64_t)));
  const char* memory = static_cast<const char*>(invocation_.slots[product_.a.slot]) +
                       product_.a.offset.evaluate(invocation_.symbols, block.index) * size_;
  std::fill_n(table + entries, kMostTileRows, table);
  if (last_ < 0) {
    for (std::int64_t row = 0; row < block.rows; ++row)
      table[row] = memory + (block.index[kRowIndex] + row) * image_stride_;
    ends[0] = block.rows;
    return {table, nullptr, ends};
  }

  const void* zeros = std::memset(worker.operands.get<char>(row_bytes_), 0, row_bytes_);
  if (sliding_taps_of(product_) != 0) {
    write_lines(block, memory, zeros, table, ends);
    return {table, nullptr, ends};
  }
  Writer writer{*this, block, memory, table, ends + block.rows, ends + 2 * block.rows};
  const std::span<Piece> pieces = cut_into_pieces(block, reinterpret_cast<Piece*>(ends + 3 * block.rows));
  // Other sums take the rows in order.
  if (product_.order.summation == ir::Summation::fma)
    std::ranges::sort(pieces, {}, [](const Piece& piece) { return std::pair(piece.kind, piece.row); });
  std::int64_t unpadded = 0;
  for (int axis = 0; axis <= last_; ++axis) unpadded = unpadded * (2 * product_.taps[axis] + 1) + product_.taps[axis];

  std::int64_t* next_end = ends;
  for (const bool skipping : {true, false}) {
    for (auto begin = pieces.begin(), end = begin; begin != pieces.end(); begin = end) {
      std::int64_t rows = 0;
      for (; end != pieces.end() && end->kind == begin->kind; ++end) rows += end->count;
      if (skipping != (least_group_ != 0 && rows >= least_group_ && begin->kind != unpadded)) continue;
      writer.append({begin, end}, skipping ? nullptr : zeros);
      if (skipping && writer.filled < block.rows) *next_end++ = writer.filled;
    }
  }
  *next_end = block.rows;
  return {table, writer.order, ends};
}

double Pixels::density(std::int64_t batch, std::int64_t images) const {
  constexpr std::int64_t kSamples = 24, kSamplesOfDenseInput = 3;
  const std::int64_t channels = row_bytes_ / size_, length = std::min<std::int64_t>(channels, 32);
  if (length == 0 || std::count(in_space_.begin(), in_space_.begin() + last_ + 1, 0) != 0) return 1;
  std::uint64_t draws = 0;
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(mix(0, draws++) % end); };
  std::int64_t zeros = 0;
  for (std::int64_t sample = 0; sample < kSamples && (zeros > 0 || sample < kSamplesOfDenseInput); ++sample) {
    Tile::Index index{};
    index[schedule::kBatchIndex] = below(batch);
    std::int64_t offset = product_.a.offset.evaluate(invocation_.symbols, index) * size_;
    offset += below(images) * image_stride_;
    for (int axis = 0; axis <= last_; ++axis) offset += below(in_space_[axis]) * strides_[axis];
    const float* first = static_cast<const float*>(invocation_.slots[product_.a.slot]) + offset / size_ +
                         below(channels / length) * length;
    zeros += std::count(first, first + length, 0.0F);
  }
  return 1 - static_cast<double>(zeros) / static_cast<double>(kSamples * length);
}

}  // namespace isobit::cpu
