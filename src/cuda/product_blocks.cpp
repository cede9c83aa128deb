// The variants of products whose weights stay in blocks.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.hpp"
#include "cuda/product.hpp"
#include "schedule/weight_blocks.hpp"

namespace isobit::cuda {
namespace {

using schedule::Contraction;

constexpr int kWeightLoaders = 128, kMostStages = 16;

int loaded_rows(const Task& task, const TileShape& tile) {
  const std::int64_t rows = task.kernel.extents[schedule::kRowIndex].bounds().high;
  return static_cast<int>(std::clamp<std::int64_t>(rows, 1, tile.rows));
}

int stage_bytes(const Task& task, const TileShape& tile) {
  const Contraction::Blocks& blocks = task.kernel.as<Contraction>().blocks;
  return static_cast<int>(std::int64_t{2} * loaded_rows(task, tile) * (tile.depth + 8) +
                          tile.columns * (tile.depth * blocks.bits / 8 + tile.depth / blocks.length * 4));
}

Variant generate(const Task& task, const TileShape& tile, int stages) {
  const Contraction& product = task.kernel.as<Contraction>();
  Source source(task);
  add_contraction(source, tile, stages);
  add_epilogue(source, 1, 1, 0);
  source.add_constant("kBits", product.blocks.bits);
  source.add_constant("kBlockLength", product.blocks.length);
  source.add_constant("kLoadedRows", loaded_rows(task, tile));
  source.add_constant("kWeightLoaders", kWeightLoaders);
  source.add_method("const void* codes()", format("return buffers[{}];", product.b));
  source.add_method("const void* parameters()", format("return buffers[{}];", product.blocks.parameters));
  const int row_loaders = loaded_rows(task, tile) <= 8 ? 32 : 64;
  return source.finish("product_blocks",
                       {.threads = 32 * tile.owners() + kWeightLoaders + row_loaders,
                        .shared_bytes = stages * stage_bytes(task, tile),
                        .blocks = tile_count(task.kernel, tile),
                        .spreads = true},
                       2);
}

/// The busiest scheduler expands its warps' weights one after the other, and no warp outruns its chain.
double cost_of(const Task& task, const TileShape& tile, double steps, double waves) {
  const Costs::Pipelined& costs = task.target.costs.pipelined;
  const double each = tile.own_columns / 8.0 * costs.expansion + tile.rows / 8.0 * costs.expanded_product;
  const double busy = waves * std::ceil(tile.owners() / costs.fma_schedulers) * each;
  return costs.start + waves * costs.block_start +
         steps * (costs.block_stage + tile.depth / 16.0 * std::max(costs.mma_latency, busy));
}

}  // namespace

std::vector<Candidate> block_candidates(const Task& task) {
  constexpr int kDepth = schedule::kBlockStage;
  const double rows = task.estimate(task.kernel.extents[schedule::kRowIndex]);
  std::vector<Candidate> candidates;
  // Columns, terms, and the columns of a warp.
  constexpr std::array<std::array<int, 3>, 7> kShapes{{{32, kDepth, 8},
                                                       {32, 2 * kDepth, 8},
                                                       {48, 2 * kDepth, 16},
                                                       {64, kDepth, 16},
                                                       {64, 2 * kDepth, 16},
                                                       {112, kDepth, 16},
                                                       {128, kDepth, 16}}};
  for (const auto& [columns, depth, own_columns] : kShapes) {
    for (int height = 8; height <= 32; height *= 2) {
      if (height > 8 && height >= 2 * rows) continue;
      const TileShape tile{height, columns, depth, height, own_columns};
      const double steps = std::ceil(task.estimate(task.kernel.as<Contraction>().channels) / tile.depth);
      const double waves = std::ceil(task.estimate(tile_count(task.kernel, tile)) / task.target.multiprocessors);
      // Some memory is left to the next kernel, which loads its weights meanwhile.
      const int room = task.target.shared_bytes_each(waves > 1 ? 3 : 2) / stage_bytes(task, tile);
      if (tile.depth > kDepth && room < 4) continue;
      const int stages = std::clamp(std::min(std::max(room, 3), static_cast<int>(steps) + 1), 2, kMostStages);
      if (stages * stage_bytes(task, tile) > task.target.shared_bytes) continue;
      candidates.push_back({format("blocks {}, {} stages", tile.name(), stages), cost_of(task, tile, steps, waves),
                            [=] { return generate(task, tile, stages); }});
    }
  }
  return candidates;
}

}  // namespace isobit::cuda
