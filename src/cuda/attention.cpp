// The variants of attention.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cuda/attention_problem.hpp"

namespace isobit::cuda {
namespace {

using schedule::Attention;
using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

std::int64_t columns_of(const schedule::Kernel& kernel) {
  return round_up(kernel.extents[kColumnIndex].bounds().high, 8);
}

/// The columns that one tile takes, if it can take `most`. Each part of a wider head computes the scores again.
std::int64_t tile_width(const schedule::Kernel& kernel, std::int64_t most) {
  const std::int64_t parts = ceil_div(columns_of(kernel), most);
  return parts == 1 ? columns_of(kernel) : round_up(ceil_div(columns_of(kernel), parts), 64);
}

Expr tile_count(const schedule::Kernel& kernel, const AttentionTile& tile) {
  return kernel.extents[kBatchIndex] * ceildiv(kernel.extents[kRowIndex], tile.rows) *
         ceildiv(kernel.extents[kColumnIndex], tile.width);
}

/// `slowness` is the time of a multiplication, where mma.sync's is 1.
double cost_of(const Task& task, const AttentionTile& tile, double slowness) {
  const double waves = std::ceil(task.estimate(tile_count(task.kernel, tile)) / task.target.multiprocessors);
  return waves * std::max(tile.rows, 64) * static_cast<double>(task.kernel.as<Attention>().depth + tile.width) *
         slowness * std::max(task.estimate(task.kernel.as<Attention>().keys) / 512, 1.0);
}

/// Of attention.cuh.
struct Cooperative {
  AttentionTile tile;
  bool by_warpgroups;
  int stages;
};

int shared_bytes(const Attention& attention, const Cooperative& config) {
  const auto pitch = [&](std::int64_t size) {
    return config.by_warpgroups ? round_up(size, 32) : round_up(size, 16) + 8;
  };
  const std::int64_t stage = attention.order.key_block * (pitch(attention.depth) + pitch(config.tile.width));
  return static_cast<int>(2 * (config.tile.rows * pitch(attention.depth) + config.stages * stage));
}

Variant generate(const Task& task, const Cooperative& config) {
  const auto& attention = task.kernel.as<Attention>();
  // The columns of the panels in which wgmma reads a head of this size.
  const auto panel_for = [](std::int64_t size) { return round_up(size, 32) % 64 == 0 ? 64 : 32; };
  Source source(task);
  add_attention(source, config.tile);
  source.add_constant("kKeyStages", config.stages);
  source.add_constant("kKeyPanel", panel_for(attention.depth));
  source.add_constant("kValuePanel", panel_for(config.tile.width));
  if (config.by_warpgroups) {
    source.use_wgmma(attention.order.key_block);
    source.use_wgmma(panel_for(config.tile.width));
  }
  const bool small_heads = std::max(attention.depth, config.tile.width) <= 64;
  const int resident_rows = attention.order.key_block == 64 ? 256 : 192;
  return source.finish(config.by_warpgroups ? "attention_wgmma" : "attention_mma",
                       {.threads = 2 * config.tile.rows,
                        .shared_bytes = shared_bytes(attention, config),
                        .blocks = tile_count(task.kernel, config.tile),
                        .spreads = true},
                       small_heads && config.tile.rows >= 64 ? resident_rows / config.tile.rows : 1);
}

void add_cooperative(const Task& task, std::vector<Candidate>& candidates) {
  const auto& attention = task.kernel.as<Attention>();
  const double blocks = std::ceil(task.estimate(attention.keys) / static_cast<double>(attention.order.key_block));
  const auto consider = [&](const Cooperative& config) {
    if (shared_bytes(attention, config) > task.target.shared_bytes) return;
    const double slowness =
        (config.stages == 1 && blocks > 1 ? 1.3 : 1 + 0.01 * config.stages) * (config.by_warpgroups ? 0.85 : 1);
    candidates.push_back({format("{} {} queries of {}, {} stages", config.by_warpgroups ? "wgmma" : "mma",
                                 config.tile.rows, config.tile.width, config.stages),
                          cost_of(task, config.tile, slowness), [=] { return generate(task, config); }});
  };
  const std::int64_t width = tile_width(task.kernel, 256);
  for (const int stages : {2, 3, 1}) {
    if (stages == 3 && blocks <= 2) continue;
    for (const int rows : {64, 32, 112, 128}) consider({{rows, width}, false, stages});
    if (!task.target.has_wgmma()) continue;
    for (const int rows : {64, 128}) consider({{rows, width}, true, stages});
  }
  if (candidates.empty()) consider({{16, tile_width(task.kernel, 128)}, false, 1});
}

/// Of attention_tma.cuh.
struct Pipelined {
  AttentionTile tile;
  int query_stages, key_stages, value_stages;
  /// Earlier segments' sums lie in shared memory.
  bool shelf;
  int resident = 1;
};

int shared_bytes(const Attention& attention, const Pipelined& config) {
  constexpr int kNotesAndBarriers = 256;
  const std::int64_t keys = attention.order.key_block;
  const std::int64_t values =
      (config.query_stages * config.tile.rows + config.key_stages * keys) * round_up(attention.depth, 64) +
      config.value_stages * keys * round_up(config.tile.width, 64);
  const std::int64_t sums = config.shelf ? config.tile.rows * round_up(config.tile.width, 32) : 0;
  return static_cast<int>(2 * values + 4 * sums + kNotesAndBarriers);
}

/// A batch entry may start anywhere, so the third axis steps through the whole buffer in vectors.
TensorMapSpec map_of(const Task& task, const schedule::Operand& operand, const Expr& rows, std::int64_t columns,
                     std::int64_t box_rows) {
  const Expr stride = rows == 1 ? 8 : operand.strides[0];
  const Expr starts = floordiv(task.buffer(operand.slot).elements - (rows - 1) * stride - columns, 8) + 1;
  return {.slot = operand.slot,
          .offset = 0,
          .sizes = {columns, max(rows, 1), max(starts, 1)},
          .strides = {stride, 8},
          .box = {64, box_rows, 1}};
}

Variant generate(const Task& task, const Pipelined& config) {
  const auto& attention = task.kernel.as<Attention>();
  Source source(task);
  add_attention(source, config.tile);
  source.add_constant("kQueryStages", config.query_stages);
  source.add_constant("kKeyStages", config.key_stages);
  source.add_constant("kValueStages", config.value_stages);
  source.add_constant("kHoldsQueries",
                      config.tile.rows <= 128 && std::max(attention.depth, config.tile.width) <= 128 ? 1 : 0);
  for (const auto& [name, operand] : {std::pair{"q", &attention.q}, {"k", &attention.k}, {"v", &attention.v}})
    source.add_method(format("int {}_start(Index i0)", name),
                      format("return int({} / 8);", source.text(operand->offset)));
  const std::int64_t block = attention.order.key_block;
  source.use_wgmma(block);
  source.use_wgmma(round_up(config.tile.width, 32));
  return source.finish(
      "attention_tma",
      {.threads = 2 * config.tile.rows + (config.tile.rows > 64 ? 128 : 32),
       .shared_bytes = shared_bytes(attention, config),
       .blocks = tile_count(task.kernel, config.tile),
       .resident_blocks = config.resident,
       .maps = {map_of(task, attention.q, task.kernel.extents[kRowIndex], attention.depth, config.tile.rows),
                map_of(task, attention.k, attention.keys, attention.depth, block),
                map_of(task, attention.v, attention.keys, task.kernel.extents[kColumnIndex].bounds().high, block)},
       .spreads = true},
      config.resident);
}

/// The deepest pipelines that fit. Room for a shelf is worth more than any stage beyond the second.
std::optional<Pipelined> fit_pipelines(const Task& task, const AttentionTile& tile, int resident) {
  const auto& attention = task.kernel.as<Attention>();
  const bool shelf = has_segments(attention);
  for (Pipelined config : {Pipelined{tile, 2, 3, 3, shelf},
                           {tile, 2, 2, 2, shelf},
                           {tile, 1, 2, 2, shelf},
                           {tile, 1, 2, 2, false},
                           {tile, 1, 2, 1, false}}) {
    config.resident = resident;
    if (shared_bytes(attention, config) <= task.target.shared_bytes_each(resident)) return config;
  }
  return std::nullopt;
}

void add_pipelined(const Task& task, std::vector<Candidate>& candidates) {
  const auto& attention = task.kernel.as<Attention>();
  const auto is_reachable = [](const schedule::Operand& operand, const Expr& rows) {
    return rows == 1 || (operand.strides[0] != 0 && operand.strides[0].is_nonnegative());
  };
  if (!task.target.has_wgmma() || attention.order.totals_by_product ||
      !is_reachable(attention.q, task.kernel.extents[kRowIndex]) || !is_reachable(attention.k, attention.keys) ||
      !is_reachable(attention.v, attention.keys))
    return;
  const std::int64_t width = tile_width(task.kernel, 256);
  const double start_up = 1 + 64 / std::max(task.estimate(attention.keys), 128.0);
  const auto consider = [&](int rows, int resident, double slowness) {
    std::optional<Pipelined> config = fit_pipelines(task, {rows, width}, resident);
    if (!config) return;
    candidates.push_back({format("tma {} queries of {}, {} resident", rows, width, resident),
                          cost_of(task, config->tile, slowness * start_up),
                          [task, chosen = *config] { return generate(task, chosen); }});
  };
  consider(128, 1, 0.45);
  consider(64, 1, 0.7);
  // A small head's softmax takes as long as its products, and a third warpgroup hides more of it. But taller tiles
  // skip less of a causal mask, which the tuner's data cannot show.
  const bool skips_by_query = attention.survey && attention.survey->strides[0] != 0;
  if (width <= 64 && !skips_by_query) consider(192, 1, 0.38);
  if (width <= 64) consider(64, 2, 0.55);
}

Variant fma_attention(const Task& task, const AttentionTile& tile) {
  constexpr std::int64_t kKeys = 64;
  constexpr std::int64_t kMostBytes = 100 << 10;
  const auto& attention = task.kernel.as<Attention>();
  const int threads = 4 * tile.rows;
  const std::int64_t operands = 4 * (tile.rows * (kKeys + 4) + kKeys * 64);
  const std::int64_t per_block = std::int64_t{4} * 17 * threads;
  const std::int64_t room = (std::min<std::int64_t>(task.target.shared_bytes, kMostBytes) - operands) / per_block;
  const std::int64_t kept = std::clamp<std::int64_t>(ceildiv(attention.keys, kKeys).bounds().high, 1, room);
  const auto bytes = static_cast<int>(operands + kept * per_block);
  Source source(task);
  add_attention(source, tile);
  source.add_constant("kChainLength", attention.order.chain_length);
  source.add_constant("kKeptBlocks", kept);
  return source.finish(
      "attention_fma",
      {.threads = threads, .shared_bytes = bytes, .blocks = tile_count(task.kernel, tile), .spreads = true},
      tile.width <= 64 ? 2 : 1);
}

}  // namespace

std::vector<Candidate> attention_candidates(const Task& task) {
  std::vector<Candidate> candidates;
  if (task.kernel.as<Attention>().order.summation == ir::Summation::tensor_core) {
    add_cooperative(task, candidates);
    add_pipelined(task, candidates);
    return candidates;
  }
  for (const int rows : {32, 64, 16}) {
    const AttentionTile tile{rows, tile_width(task.kernel, 256)};
    candidates.push_back({format("fma {} queries", rows), cost_of(task, tile, (rows + 32) / 96.0),
                          [=] { return fma_attention(task, tile); }});
  }
  return candidates;
}

}  // namespace isobit::cuda
