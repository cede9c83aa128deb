// The variant of products with few rows, whose time is that of reading their weights.
#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "base/text.hpp"
#include "cuda/product.hpp"
#include "schedule/traits.hpp"

namespace isobit::cuda {
namespace {

using schedule::Contraction;
using schedule::kColumnIndex;
using schedule::kRowIndex;

constexpr int kSlice = 64, kMostRows = 64;
/// Of an H100: its second-level cache, and what its memory delivers in a cycle.
constexpr double kCacheBytes = 50 << 20, kMemoryBytesPerCycle = 1700;

bool fits(const Task& task) {
  const Contraction& product = task.kernel.as<Contraction>();
  const Expr& rows = task.kernel.extents[kRowIndex];
  const std::int64_t channels = product.channels.constant().value_or(0);
  return task.target.has_wgmma() && is_half(product.dtype) && product.taps.empty() &&
         task.kernel.extents[schedule::kBatchIndex] == 1 && rows.bounds().high <= kMostRows && channels > 0 &&
         channels % kSlice == 0 && task.kernel.extents[kColumnIndex].constant() &&
         task.buffer(product.b).kind == schedule::Buffer::Kind::constant &&
         (rows == 1 || product.a.strides[0].bounds().low > 0);
}

std::int64_t packed_lines(const Task& task) {
  return round_up(task.kernel.extents[kColumnIndex].bounds().high, schedule::kRowGroup);
}

/// The narrowest that gives each multiprocessor one tile at most.
TileShape tile_for(const Task& task) {
  const std::int64_t most = task.kernel.extents[kRowIndex].bounds().high;
  const int rows = most <= 8 ? 8 : most <= 16 ? 16 : 32;
  const std::int64_t share = round_up(ceil_div(packed_lines(task), std::int64_t{task.target.multiprocessors}), 16);
  const auto columns = static_cast<int>(std::clamp<std::int64_t>(share, most > rows ? 32 : 16, 64));
  return {rows, columns, (rows <= 16 && columns <= 32 ? 4 : 2) * kSlice, rows, columns};
}

/// TMA takes the slices of a line as a third axis, so that one copy fills a stage.
TensorMapSpec map_of(const Task& task, schedule::Operand operand, const Expr& lines, int box_lines, int depth) {
  const Contraction& product = task.kernel.as<Contraction>();
  return {.slot = operand.slot,
          .offset = operand.offset.with_index(schedule::kBatchIndex, 0),
          .sizes = {kSlice, lines, floordiv(product.channels, kSlice)},
          .strides = {lines == 1 ? product.channels : operand.strides[0], kSlice},
          .box = {kSlice, box_lines, depth / kSlice},
          .dtype = product.dtype};
}

Variant generate(const Task& task, const TileShape& tile) {
  constexpr int kThreads = 192, kBarrierBytes = 16, kSharing = 2;
  const Contraction& product = task.kernel.as<Contraction>();
  const Expr& rows = task.kernel.extents[kRowIndex];
  const Expr tiles = ceildiv(rows, tile.rows) * ceil_div(packed_lines(task), std::int64_t{tile.columns});
  const double blocks = std::min<double>(task.estimate(tiles), task.target.multiprocessors);
  const int stage_bytes = 2 * tile.depth * (tile.rows + tile.columns) + kBarrierBytes;
  const double steps =
      std::ceil(task.estimate(product.channels) / tile.depth) * std::ceil(task.estimate(tiles) / blocks);
  // An instruction reads 64 lines of weights, which may reach beyond the last stage.
  const int overhang = std::max(2 * ((64 - tile.columns) * kSlice - tile.rows * tile.depth), 0);
  const int room = (task.target.shared_bytes_each(kSharing) - overhang) / stage_bytes;
  const int stages = static_cast<int>(std::clamp<double>(steps, 2, room));
  const double wave_bytes = 2 * blocks * tile.depth * tile.columns;

  Source source(task);
  add_contraction(source, tile, stages);
  add_epilogue(source, 1, 1, 0);
  source.use_wgmma(tile.rows);
  source.add_constant("kPace", std::llround(wave_bytes / kMemoryBytesPerCycle));
  return source.finish(
      "product_streamed",
      {.threads = kThreads,
       .shared_bytes = stages * stage_bytes + overhang,
       .blocks = tiles,
       .resident_blocks = 1,
       .maps = {map_of(task, product.a, rows, tile.rows, tile.depth),
                map_of(task, {product.b, 0, {product.channels}}, packed_lines(task), tile.columns, tile.depth)}},
      kSharing);
}

}  // namespace

bool outgrows_cache(const schedule::Plan& plan) {
  std::set<int> seen;
  double bytes = 0;
  for (const schedule::Kernel& kernel : plan.kernels) {
    const auto* product = std::get_if<Contraction>(&kernel.work);
    if (product == nullptr || !seen.insert(kernel.buffers[product->b]).second) continue;
    const schedule::Buffer& weights = plan.buffers[kernel.buffers[product->b]];
    if (weights.kind == schedule::Buffer::Kind::constant)
      bytes += static_cast<double>(weights.elements.bounds().high) * static_cast<double>(size_of(weights.dtype));
  }
  return bytes > kCacheBytes;
}

std::vector<Candidate> streamed_candidates(const Task& task) {
  if (!fits(task)) return {};
  const TileShape tile = tile_for(task);
  // Where the cache holds the weights, only random schedules take it.
  const double bytes = 2 * task.estimate(task.kernel.as<Contraction>().channels * packed_lines(task));
  const double cost = outgrows_cache(task.plan) ? bytes / kMemoryBytesPerCycle : std::numeric_limits<double>::max();
  return {{"streamed " + tile.name(), cost, [=] { return generate(task, tile); }}};
}

}  // namespace isobit::cuda
