// Matmul and convolution. Rows of the input are reached through a table of pointers, so nothing is repacked.
#include <algorithm>
#include <cstring>

#include "cpu/tile_program.hpp"

namespace isobit::cpu {
namespace {

using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;
using Sizes = std::array<std::int64_t, ir::kHighestRank>;

/// A contraction's sizes in one run.
struct Geometry {
  Geometry(const schedule::Kernel& kernel, std::span<const std::int64_t> symbols)
      : batch(kernel.extents[kBatchIndex].evaluate(symbols)),
        rows(kernel.extents[kRowIndex].evaluate(symbols)),
        columns(kernel.extents[kColumnIndex].evaluate(symbols)),
        channels(kernel.contraction.channels.evaluate(symbols)),
        image_stride(kernel.contraction.a.strides[0].evaluate(symbols)) {
    const schedule::Contraction& product = kernel.contraction;
    for (std::size_t axis = 0; axis < product.taps.size(); ++axis) {
      in_space[axis] = product.in_space[axis].evaluate(symbols);
      out_space[axis] = product.out_space[axis].evaluate(symbols);
      padding[axis] = product.padding[axis].evaluate(symbols);
      strides[axis] = product.a.strides[axis + 1].evaluate(symbols);
    }
  }

  std::int64_t batch, rows, columns, channels, image_stride;
  Sizes in_space{}, out_space{}, padding{}, strides{};
};

class Contraction : public Kernel {
 public:
  Contraction(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        product_(kernel.contraction),
        options_(options),
        taps_(product_.tap_count()),
        size_(static_cast<std::int64_t>(size_of(product_.dtype))),
        epilogue_(kernel, schedule::stores_of(kernel), {kRowIndex, kColumnIndex}, options) {}

  void run(const Invocation& invocation) const override {
    constexpr std::int64_t kTasksPerThread = 8;
    constexpr std::int64_t kCachedWeightBytes = 256 << 10;
    const Geometry geometry(kernel_, invocation.symbols);
    if (geometry.batch * geometry.rows * geometry.columns == 0) return;
    const std::int64_t width = options_.isa.panel_width;
    const std::int64_t panels = ceil_div(geometry.columns, width);
    const std::int64_t wanted = kTasksPerThread * invocation.pool.size();

    // Blocks of rows, and bands of panels that stay in the second-level cache from one block to the next.
    const std::int64_t most_blocks = ceil_div(geometry.rows, 24);
    const std::int64_t blocks = std::max(ceil_div(geometry.rows, options_.block_rows),
                                         std::min(most_blocks, ceil_div(wanted, geometry.batch * panels)));
    const std::int64_t cached =
        kCachedWeightBytes / std::max<std::int64_t>(taps_ * geometry.channels * width * size_, 1);
    const std::int64_t band =
        std::clamp<std::int64_t>(std::min(cached, geometry.batch * blocks * panels / wanted), 1, panels);
    const std::int64_t bands = ceil_div(panels, band);

    invocation.pool.run(geometry.batch * bands * blocks, [&](std::int64_t task, int worker) {
      Tile tile;
      tile.index[kBatchIndex] = task / blocks / bands;
      tile.index[kRowIndex] = task % blocks * geometry.rows / blocks;
      tile.rows = (task % blocks + 1) * geometry.rows / blocks - tile.index[kRowIndex];
      const std::int64_t first = task / blocks % bands * band;
      run_block(geometry, tile, first, std::min(first + band, panels), invocation, invocation.workers[worker]);
    });
  }

 private:
  void run_block(const Geometry& geometry, Tile tile, std::int64_t first_panel, std::int64_t end_panel,
                 const Invocation& invocation, Worker& worker) const {
    const std::int64_t width = options_.isa.panel_width;
    const std::int64_t panel_bytes = taps_ * geometry.channels * width * size_;
    const char* b = static_cast<const char*>(invocation.slots[product_.b]) +
                    tile.index[kBatchIndex] * ceil_div(geometry.columns, width) * panel_bytes;
    ProductBlock block{.a = locate_rows(geometry, tile, invocation, worker),
                       .b = nullptr,
                       .result = worker.results.get<float>(tile.rows * width),
                       .rows = tile.rows,
                       .columns = 0,
                       .taps = taps_,
                       .channels = geometry.channels,
                       .b_stride = width,
                       .result_stride = width};
    for (std::int64_t panel = first_panel; panel < end_panel; ++panel) {
      tile.index[kColumnIndex] = panel * width;
      block.columns = tile.columns = std::min(width, geometry.columns - panel * width);
      block.b = b + panel * panel_bytes;
      if (product_.summation == ir::Summation::fma) {
        options_.isa.multiply(block);
      } else {
        std::fill_n(block.result, tile.rows * width, 0.0F);
        options_.isa.accumulate_like_hopper(block, product_.dtype);
      }
      epilogue_.run_epilogue(tile, {block.result, width}, invocation, worker);
    }
  }

  /// The channels that each tap of each row reads. Taps in the padding read zeros.
  const void* const* locate_rows(const Geometry& geometry, const Tile& tile, const Invocation& invocation,
                                 Worker& worker) const {
    const auto** table = worker.pointers.get<const void*>(taps_ * tile.rows);
    const char* a = static_cast<const char*>(invocation.slots[product_.a.slot]) +
                    product_.a.offset.evaluate(invocation.symbols, tile.index) * size_;
    const int last = static_cast<int>(product_.taps.size()) - 1;
    if (last < 0) {
      for (std::int64_t row = 0; row < tile.rows; ++row)
        table[row] = a + (tile.index[kRowIndex] + row) * geometry.image_stride * size_;
      return table;
    }
    char* zeros = worker.operands.get<char>(geometry.channels * size_);
    std::memset(zeros, 0, geometry.channels * size_);

    // One line of the output at a time: along it only the last coordinate moves.
    for (std::int64_t row = 0, count = 0; row < tile.rows; row += count) {
      Sizes corner;
      std::int64_t image = tile.index[kRowIndex] + row;
      count = std::min(tile.rows - row, geometry.out_space[last] - image % geometry.out_space[last]);
      for (int axis = last; axis >= 0; image /= geometry.out_space[axis--]) {
        corner[axis] = image % geometry.out_space[axis] * product_.strides[axis] - geometry.padding[axis];
      }
      Sizes tap{};
      for (std::int64_t number = 0; number < taps_; ++number) {
        std::int64_t offset = image * geometry.image_stride;
        bool inside = true;
        for (int axis = 0; axis < last; ++axis) {
          const std::int64_t position = corner[axis] + tap[axis] * product_.dilations[axis];
          inside = inside && position >= 0 && position < geometry.in_space[axis];
          offset += position * geometry.strides[axis];
        }
        const void** entries = table + number * tile.rows + row;
        for (std::int64_t i = 0, x = corner[last] + tap[last] * product_.dilations[last]; i < count;
             ++i, x += product_.strides[last]) {
          entries[i] = inside && x >= 0 && x < geometry.in_space[last]
                           ? a + (offset + x * geometry.strides[last]) * size_
                           : zeros;
        }
        for (int axis = last; axis >= 0 && ++tap[axis] == product_.taps[axis]; --axis) tap[axis] = 0;
      }
    }
    return table;
  }

  const schedule::Kernel& kernel_;
  const schedule::Contraction& product_;
  KernelOptions options_;
  std::int64_t taps_, size_;
  TileProgram epilogue_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_contraction(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Contraction>(kernel, options);
}

}  // namespace isobit::cpu
