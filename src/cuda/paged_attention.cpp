// The variants of paged attention.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cuda/attention_problem.hpp"
#include "schedule/stages.hpp"

namespace isobit::cuda {
namespace {

using schedule::PagedAttention;
using Stage = PagedAttention::Stage;

constexpr int kThreads = 256;

/// What kernels/cuda/paged.cuh lists.
Source source_for(const Task& task) {
  const auto& paged = task.kernel.as<PagedAttention>();
  Source source(task);
  schedule::Attention dense;
  static_cast<ir::attr::Attention&>(dense) = paged;
  dense.keys = paged.stage == Stage::segments ? paged.order.segment : paged.table_width * paged.page_size;
  add_softmax(source, dense);
  source.add_member(format("using Element = {};", element_name(paged.dtype)));
  source.add_constant("kDepth", paged.depth);
  source.add_constant("kHeads", paged.heads);
  source.add_constant("kSharedHeads", paged.shared_heads);
  source.add_constant("kSegmentPitch", paged.depth + schedule::kSegmentTotals);
  source.add_size("tokens", task.kernel.extents[0]);
  source.add_size("segments", paged.segments);
  source.add_method("void* result()", format("return buffers[{}];", task.kernel.buffers.size() - 1));
  source.add_method("float* segment_sums()",
                    format("return static_cast<float*>(buffers[{}]);", task.kernel.buffers.size() - 2));
  if (paged.stage == Stage::merge) return source;

  source.add_constant("kPageSize", paged.page_size);
  source.add_constant("kWindow", paged.window);
  source.add_size("sequences", task.kernel.extents[1]);
  source.add_size("pages", paged.pages);
  source.add_size("table_width", paged.table_width);
  const auto add_buffer = [&](std::string_view type, std::string_view name, int slot) {
    source.add_method(format("const {}* {}()", type, name),
                      format("return static_cast<const {}*>(buffers[{}]);", type, slot));
  };
  add_buffer("Element::Stored", "queries", PagedAttention::kQueries);
  add_buffer("i32", "table", PagedAttention::kTable);
  add_buffer("i32", "starts", PagedAttention::kStarts);
  add_buffer("i32", "pasts", PagedAttention::kPasts);
  for (const auto& [name, cache] : {std::pair{"key", &paged.keys}, {"value", &paged.values}}) {
    source.add_method(
        format("const Element::Stored* {}_row(Index i0, Index row, Index head)", name),
        format("return static_cast<const Element::Stored*>(buffers[{}]) + ({} + row * {} + head * {});", cache->slot,
               source.text(cache->offset), source.text(cache->strides[0]), source.text(cache->strides[1])));
  }
  return source;
}

/// Of paged_mma.cuh.
struct Tiling {
  int rows, stages;
  /// The warps that share each 16 rows.
  int team = 1;
};

int shared_bytes(const PagedAttention& paged, Tiling tiling) {
  const std::int64_t exchanged = tiling.team > 1 ? 32 * paged.order.key_block : 0;
  return static_cast<int>(
      2 * (round_up(paged.depth, 16) + 8) * (tiling.rows + 2 * tiling.stages * paged.order.key_block) + exchanged);
}

std::int64_t tile_tokens(const PagedAttention& paged, Tiling tiling) {
  return paged.stage == Stage::segments ? 1 : tiling.rows / (paged.heads / paged.shared_heads);
}

Expr block_count(const schedule::Kernel& kernel, Tiling tiling) {
  const auto& paged = kernel.as<PagedAttention>();
  const std::int64_t together = tile_tokens(paged, tiling);
  const Expr tiles = together == 1 ? kernel.extents[0] : floordiv(kernel.extents[0], together) + kernel.extents[1];
  return tiles * paged.shared_heads * paged.segments;
}

Variant on_tensor_cores(const Task& task, Tiling tiling) {
  constexpr int kCopiers = 128;
  const auto& paged = task.kernel.as<PagedAttention>();
  Source source = source_for(task);
  source.add_constant("kRows", tiling.rows);
  source.add_constant("kTokens", tile_tokens(paged, tiling));
  source.add_constant("kKeyStages", tiling.stages);
  source.add_constant("kTeam", tiling.team);
  source.add_constant("kSegmentKeys", paged.order.segment);
  source.add_constant("kSplits", paged.stage == Stage::segments ? 1 : 0);
  // Without this bound, the registers of one block of a decoding step would keep a second out.
  const bool pairs = paged.stage == Stage::segments && shared_bytes(paged, tiling) <= task.target.shared_bytes_each(2);
  return source.finish("paged_mma",
                       {.threads = 2 * tiling.rows * tiling.team + (tiling.rows < 64 ? kCopiers : 0),
                        .shared_bytes = shared_bytes(paged, tiling),
                        .blocks = block_count(task.kernel, tiling)},
                       pairs ? 2 : 1);
}

/// The time of a wave falls with the keys that are on their way, and a block's with its warps.
double cost_of(const Task& task, Tiling tiling) {
  const auto& paged = task.kernel.as<PagedAttention>();
  const int resident =
      std::min(task.target.shared_bytes_each(1) / (shared_bytes(paged, tiling) + kReservedSharedBytes), 4);
  const double waves = std::ceil(task.estimate(block_count(task.kernel, tiling)) /
                                 (task.target.multiprocessors * std::max(resident, 1)));
  return waves * (tiling.stages == 1 ? 4 : 1 + 1.0 / tiling.stages);
}

}  // namespace

std::vector<Candidate> paged_attention_candidates(const Task& task) {
  const auto& paged = task.kernel.as<PagedAttention>();
  const Expr rows = task.kernel.extents[0] * paged.heads;
  if (paged.stage == Stage::merge) {
    const Expr blocks = ceildiv(rows * paged.depth, kThreads);
    return {
        {"plain", 1, [=] { return source_for(task).finish("paged_merge", {.threads = kThreads, .blocks = blocks}); }}};
  }
  if (paged.order.summation == ir::Summation::fma)
    return {{"plain", 1, [=] { return source_for(task).finish("paged_fma", {.threads = kThreads, .blocks = rows}); }}};

  const auto fewest = static_cast<int>(round_up(paged.heads / paged.shared_heads, 16));
  std::vector<Candidate> candidates;
  const auto consider = [&](Tiling tiling) {
    if (tiling.rows < fewest || shared_bytes(paged, tiling) > task.target.shared_bytes) return;
    candidates.push_back({format("mma {} queries, {} stages, teams of {}", tiling.rows, tiling.stages, tiling.team),
                          cost_of(task, tiling), [=] { return on_tensor_cores(task, tiling); }});
  };
  if (paged.stage == Stage::segments) {
    const int team = paged.heads <= 8 * paged.shared_heads && paged.depth % 64 == 0 ? 4 : 1;
    // Two blocks on a multiprocessor keep enough keys on their way without a third stage, and start sooner.
    const bool pairs = task.estimate(block_count(task.kernel, {fewest, 2})) > task.target.multiprocessors &&
                       shared_bytes(paged, {fewest, 2, team}) <= task.target.shared_bytes_each(2);
    for (const int stages : {2, 3, 1}) {
      if (stages < 3 || !pairs) consider({fewest, stages, team});
    }
  } else {
    for (const Tiling tiling : {Tiling{64, 2}, {128, 2}, {64, 1}, {128, 1}}) consider(tiling);
    if (candidates.empty()) consider({fewest, 1});
  }
  if (candidates.empty()) {
    fail(R"({} heads of {} that share their keys do not fit the shared memory of {}. Pass arithmetic="ieee".)",
         paged.heads / paged.shared_heads, paged.depth, task.target.name());
  }
  return candidates;
}

}  // namespace isobit::cuda
