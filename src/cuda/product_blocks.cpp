// The variants of products whose weights stay in blocks.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cuda/product.hpp"
#include "schedule/weight_blocks.hpp"

namespace isobit::cuda {
namespace {

using schedule::Contraction;

int stage_bytes(const TileShape& tile, const Contraction::Blocks& blocks) {
  return static_cast<int>(std::int64_t{2} * tile.rows * (tile.depth + 8) +
                          tile.columns * (tile.depth * blocks.bits / 8 + tile.depth / blocks.length * 4));
}

Variant generate(const Task& task, const TileShape& tile, int stages) {
  const Contraction& product = task.kernel.as<Contraction>();
  Source source(task);
  add_contraction(source, tile, stages);
  add_epilogue(source, 2, 1, 0);
  source.add_constant("kBits", product.blocks.bits);
  source.add_constant("kBlockLength", product.blocks.length);
  source.add_method("const void* codes()", format("return buffers[{}];", product.b));
  source.add_method("const void* parameters()", format("return buffers[{}];", product.blocks.parameters));
  return source.finish("product_blocks", {.threads = 32 * tile.owners(),
                                          .shared_bytes = stages * stage_bytes(tile, product.blocks),
                                          .blocks = tile_count(task.kernel, tile),
                                          .spreads = true});
}

}  // namespace

std::vector<Candidate> block_candidates(const Task& task) {
  const Costs::Pipelined& costs = task.target.costs.pipelined;
  const Contraction& product = task.kernel.as<Contraction>();
  const double rows = task.estimate(task.kernel.extents[schedule::kRowIndex]);
  const double steps = std::ceil(task.estimate(product.channels) / schedule::kBlockStage);
  std::vector<Candidate> candidates;
  for (const int tile_rows : {16, 32}) {
    if (tile_rows > 16 && rows <= 16) continue;
    for (const auto& [columns, own] : {std::pair{32, 8}, {16, 8}, {64, 8}, {64, 16}, {128, 16}, {128, 32}}) {
      const TileShape tile{tile_rows, columns, schedule::kBlockStage, tile_rows, own};
      const double waves = std::ceil(task.estimate(tile_count(task.kernel, tile)) / task.target.multiprocessors);
      const int room = task.target.shared_bytes_each(static_cast<int>(std::clamp(waves, 2.0, 4.0)));
      const int stages =
          std::clamp(std::min(room / stage_bytes(tile, product.blocks), static_cast<int>(steps) + 1), 2, 8);
      if (stages * stage_bytes(tile, product.blocks) > task.target.shared_bytes) continue;
      // For 16 terms: a warp's instructions, and the cycles of shared memory that its rows take.
      const double instructions = own / 8.0 * (costs.expansion_instructions + tile_rows / 8.0) + tile_rows / 16.0;
      const double busy = tile.owners() * std::max(instructions / costs.fma_schedulers, tile_rows / 4.0);
      const double alone = std::max(costs.mma_latency, costs.fma_lone_warp * instructions);
      candidates.push_back({format("blocks {}, {} stages", tile.name(), stages),
                            costs.start + steps * (costs.mma_stage + tile.depth / 16.0 * std::max(alone, waves * busy)),
                            [=] { return generate(task, tile, stages); }});
    }
  }
  return candidates;
}

}  // namespace isobit::cuda
