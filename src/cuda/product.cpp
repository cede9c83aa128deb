// The variants of products that fill their stages with cp.async: by FMA and by mma.sync.
#include "cuda/product.hpp"

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "cuda/program_text.hpp"
#include "schedule/indexing.hpp"
#include "schedule/traits.hpp"

namespace isobit::cuda {
namespace {

using schedule::Contraction;
using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

void add_geometry(Source& source, const Contraction& product) {
  const std::size_t rank = product.taps.size();
  Shape pixels = product.out_space;
  pixels.insert(pixels.begin(), product.images);
  const schedule::Index output =
      schedule::unflatten(Expr::index(kRowIndex, source.task().kernel.extents[kRowIndex]), pixels);
  const schedule::Index tap = schedule::unflatten(Expr::index(0, product.tap_count()), to_shape(product.taps));
  Expr offset = product.a.offset + output[0] * product.a.strides[0];
  Expr tap_offset;
  std::vector<std::string> corner;
  std::vector<std::string> distance;
  std::string inside = "true";
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const Expr at = output[axis + 1] * product.strides[axis] - product.padding[axis];
    const Expr step = tap[axis] * product.dilations[axis];
    offset = offset + at * product.a.strides[axis + 1];
    tap_offset = tap_offset + step * product.a.strides[axis + 1];
    corner.push_back(source.text(at));
    distance.push_back(source.text(step));
    inside += format(" && pixel.at[{0}] + {1} >= 0 && pixel.at[{0}] + {1} < {2}", axis, distance.back(),
                     source.text(product.in_space[axis]));
  }
  source.add_constant("kRank", static_cast<std::int64_t>(rank));
  source.add_constant("kTaps", product.tap_count());
  source.add_member("struct Pixel { Index offset, image, at[kRank + 1]; };");
  source.add_method("Pixel pixel(Index i0, Index i1)",
                    format("return {{{}, {}, {{{}}}}};", source.text(offset), source.text(output[0]), join(corner)));
  source.add_method("Array<Index, kRank + 1> tap_distance(Index i0)", format("return {{{{{}}}}};", join(distance)));
  source.add_method("Index tap_offset(Index i0)", format("return {};", source.text(tap_offset)));
  source.add_method("bool inside(const Pixel& pixel, Index i0)", format("return {};", inside));
}

/// Cycles for the whole kernel, from those that one block needs per stage alone and of its multiprocessor's time.
double pipeline_cost(const Task& task, const TileShape& tile, double depth, double latency, double occupancy) {
  const double waves = std::ceil(task.estimate(tile_count(task.kernel, tile)) / task.target.multiprocessors);
  const Costs::Pipelined& costs = task.target.costs.pipelined;
  const double epilogue = costs.epilogue_factor * tile.rows * tile.columns * epilogue_cycles(task);
  return costs.start + std::ceil(depth / tile.depth) * std::max(latency, waves * occupancy) + waves * epilogue;
}

constexpr int kFmaStages = 3;

int fma_shared_bytes(const TileShape& tile, int teams) {
  const int stage = tile.rows * (tile.depth + 4) + tile.depth * tile.columns;
  return 4 * (teams * kFmaStages * stage + std::max((teams - 1) * tile.rows * tile.columns, tile.owners()));
}

Variant fma_product(const Task& task, const TileShape& tile, int teams) {
  const Contraction& product = task.kernel.as<Contraction>();
  const auto aligned = [](const Expr& value) { return schedule::is_multiple(value, 4); };
  const bool vectors =
      aligned(product.channels) && aligned(product.a.offset) && std::ranges::all_of(product.a.strides, aligned);
  Source source(task);
  add_contraction(source, tile, kFmaStages);
  source.add_constant("kTeams", teams);
  add_epilogue(source, 4, 1, 0);
  source.add_constant("kLoadWidth", vectors ? 4 : 1);
  source.add_constant("kPanelWidth", kPanelWidth);
  source.add_constant("kChainLength", product.order.chain_length);
  return source.finish("product_fma", {.threads = teams * tile.owners(),
                                       .shared_bytes = fma_shared_bytes(tile, teams),
                                       .blocks = tile_count(task.kernel, tile),
                                       .spreads = true});
}

int mma_stage_bytes(const Task& task, const TileShape& tile) {
  return (tile.rows + tile.columns) * (tile.depth * operand_bytes(task) + 16);
}

Variant mma_product(const Task& task, const TileShape& tile, int stages) {
  Source source(task);
  add_contraction(source, tile, stages);
  add_epilogue(source, 8, tile.own_rows / 8, 64);
  return source.finish("product_mma", {.threads = 32 * tile.owners(),
                                       .shared_bytes = stages * mma_stage_bytes(task, tile),
                                       .blocks = tile_count(task.kernel, tile),
                                       .spreads = true});
}

/// Rows 32 bytes apart modulo 128 let a half-warp read its weights without a bank conflict.
int weight_pitch(const Task& task, int depth) {
  const int step = 32 / operand_bytes(task);
  return depth + (depth / step % 2 == 0 ? step : 0);
}

bool is_exact(const schedule::Kernel& kernel) {
  return kernel.is<Contraction>() && kernel.as<Contraction>().order.summation == ir::Summation::exact;
}

Variant direct_product(const Task& task, const TileShape& tile, int resident) {
  Source source(task);
  add_contraction(source, tile, 1);
  add_epilogue(source, 8, tile.own_rows / 8, 32);
  source.add_constant("kWeightPitch", weight_pitch(task, tile.depth));
  const Expr blocks = tile_count(task.kernel, tile);
  return source.finish("product_direct",
                       {.threads = 32 * tile.owners(),
                        .shared_bytes = operand_bytes(task) * tile.columns * weight_pitch(task, tile.depth),
                        .blocks = blocks,
                        .resident_blocks = resident,
                        .wants_cache = task.estimate(blocks) > 4 * resident * task.target.multiprocessors,
                        .spreads = true},
                       resident);
}

}  // namespace

std::vector<Candidate> direct_candidates(const Task& task) {
  const Contraction& product = task.kernel.as<Contraction>();
  const std::int64_t channels = product.channels.constant().value_or(0);
  const std::int64_t depth = round_up(channels, schedule::instruction_depth(product.dtype)) * product.tap_count();
  const int size = operand_bytes(task);
  const std::int64_t columns = round_up(task.kernel.extents[kColumnIndex].constant().value_or(0), schedule::kRowGroup);
  std::vector<Candidate> candidates;
  if (task.kernel.extents[kBatchIndex] != 1 || channels * size % 8 != 0 || depth == 0 || depth * size > 864 ||
      columns == 0 || columns > 160 || depth * size * columns > 44 << 10)
    return candidates;
  // Before Hopper an instruction adds floats in two steps, so the order of its terms matters.
  if (!is_exact(task.kernel) && task.target.architecture < 90) return candidates;
  const Costs::Direct& costs = task.target.costs.direct;
  // The cache looks up one line per cycle, and a load reads eight rows.
  const double row_distance =
      task.estimate(product.a.strides.back() * (product.strides.empty() ? 1 : product.strides.back()));
  const double lines = std::clamp(row_distance * size / 16 + 1, 2.0, 8.0);
  for (const int own_rows : {16, 32}) {
    const auto accumulators = static_cast<int>(own_rows * columns / 32);
    if (accumulators > 128) continue;
    const int resident = accumulators <= 32 ? 2 : 1;
    const TileShape tile{own_rows * (accumulators <= 96 && resident == 1 ? 12 : 8), static_cast<int>(columns),
                         static_cast<int>(depth), own_rows, static_cast<int>(columns)};
    const double per_warp = tile.depth * size / 32.0 * (own_rows / 8.0 * lines + tile.columns / 4.0) +
                            own_rows * tile.columns * epilogue_cycles(task);
    const double waves = std::ceil(task.estimate(tile_count(task.kernel, tile)) / task.target.multiprocessors);
    candidates.push_back({"direct " + tile.name(),
                          costs.start + costs.start_per_term * tile.depth * size / 2 + waves * tile.owners() * per_warp,
                          [=] { return direct_product(task, tile, resident); }});
  }
  return candidates;
}

std::string TileShape::name() const { return format("{}x{}x{} in {}x{}", rows, columns, depth, own_rows, own_columns); }

void add_epilogue(Source& source, int lanes, int lines, int spare_registers) {
  const schedule::Kernel& kernel = source.task().kernel;
  source.add_size("batch", kernel.extents[kBatchIndex]);
  source.add_size("rows", kernel.extents[kRowIndex]);
  source.add_size("columns", kernel.extents[kColumnIndex]);
  const ProgramText program(source, schedule::stores_of(kernel), kColumnIndex, lanes);
  source.add_member(format("struct Fetched {{\n{}}};", program.fetched_members()));
  source.add_method("Fetched fetch(Index i0, Index i1, Index i2)",
                    format("Fetched fetched;\n{}return fetched;", program.fetch()));
  source.add_member(format("using Sum = {};", is_exact(kernel) ? "int" : "float"));
  source.add_method("void finish(Index i0, Index i1, Index i2, const Fetched& fetched, const Sum* sums)",
                    program.finish());
  const int of_columns = program.fetched_registers(kRowIndex, false);
  const int of_rows = lines * program.fetched_registers(kRowIndex, true);
  int ahead = std::max(spare_registers / std::max(of_columns + of_rows, 1), 1), columns_ahead = ahead;
  // Scales and shifts come from a cache, and would take most of the registers that rows of bytes need for theirs.
  if (of_rows > 0 && of_columns >= of_rows && is_exact(kernel)) {
    columns_ahead = std::min(ahead, 2);
    ahead = std::max(ahead, (spare_registers + 4 - columns_ahead * of_columns) / of_rows);
  }
  source.add_constant("kLanes", lanes);
  source.add_constant("kFetchAhead", ahead);
  source.add_constant("kColumnsAhead", columns_ahead);
  source.add_method("void fetch_columns(Index i0, Index i2, Fetched& fetched)",
                    columns_ahead < ahead ? program.fetch_without(kRowIndex) : "");
}

void add_contraction(Source& source, const TileShape& tile, int stages) {
  const Contraction& product = source.task().kernel.as<Contraction>();
  source.add_constant("kRows", tile.rows);
  source.add_constant("kColumns", tile.columns);
  source.add_constant("kDepth", tile.depth);
  source.add_constant("kOwnRows", tile.own_rows);
  source.add_constant("kOwnColumns", tile.own_columns);
  source.add_constant("kStages", stages);
  source.add_constant("kBand", tiles_across_band(source.task(), tile));
  source.add_constant("kConstantWeights",
                      source.task().buffer(product.b).kind == schedule::Buffer::Kind::constant ? 1 : 0);
  source.add_member(format("using Element = {};", element_name(product.dtype)));
  source.add_member(format(
      "using Instruction = {};",
      source.task().target.has_tensor_cores() || !is_exact(source.task().kernel) ? "Element" : "InQuarters<Element>"));
  source.add_size("channels", product.channels);
  for (const auto& [name, slot] : {std::pair{"a", product.a.slot}, std::pair{"b", product.b}}) {
    source.add_method(format("const Element::Stored* {}()", name),
                      format("return static_cast<const Element::Stored*>(buffers[{}]);", slot));
  }
  add_geometry(source, product);
}

std::int64_t tiles_across_band(const Task& task, const TileShape& tile) {
  constexpr double kCachedBytes = 8 << 20;
  const Contraction& product = task.kernel.as<Contraction>();
  const double column_bytes =
      task.estimate(product.channels * product.tap_count()) * static_cast<double>(size_of(product.dtype));
  const double wave_side = std::sqrt(1.0 * task.target.multiprocessors * tile.rows * tile.columns);
  const double columns = std::max(kCachedBytes / column_bytes, wave_side);
  if (task.estimate(task.kernel.extents[kColumnIndex]) < 1.5 * columns ||
      task.kernel.extents[kRowIndex].bounds().high <= tile.rows)
    return 0;
  return std::llround(columns / tile.columns);
}

Expr tile_count(const schedule::Kernel& kernel, const TileShape& tile, int stacked) {
  return kernel.extents[kBatchIndex] * ceildiv(kernel.extents[kRowIndex], std::int64_t{tile.rows} * stacked) *
         ceildiv(kernel.extents[kColumnIndex], tile.columns);
}

double epilogue_cycles(const Task& task) {
  const Costs::Epilogue& costs = task.target.costs.epilogue;
  std::size_t bytes = 0;
  double instructions = 0;
  for (const schedule::Instruction& instruction : task.kernel.program) {
    if (instruction.slot >= 0 && instruction.offset.uses_index(kRowIndex)) bytes += size_of(instruction.dtype);
    instructions += instruction.kind == schedule::Instruction::Kind::map && ir::needs_floats(instruction.fn)
                        ? costs.instructions_per_function
                        : 1;
  }
  return std::max(static_cast<double>(bytes) / costs.bytes_per_cycle, instructions / costs.instructions_per_cycle);
}

std::vector<Candidate> fma_candidates(const Task& task) {
  const Costs::Pipelined& costs = task.target.costs.pipelined;
  const double depth =
      task.estimate(task.kernel.as<Contraction>().channels * task.kernel.as<schedule::Contraction>().tap_count());
  const auto chain_length = static_cast<double>(task.kernel.as<Contraction>().order.chain_length);
  const double chains = std::ceil(depth / chain_length);
  std::vector<Candidate> candidates;
  for (const TileShape tile : {TileShape{64, 64, 16, 4, 4},
                               {128, 128, 16, 8, 8},
                               {128, 64, 16, 8, 8},
                               {64, 64, 16, 8, 8},
                               {64, 64, 16, 8, 4},
                               {128, 32, 16, 8, 4},
                               {32, 64, 16, 8, 4},
                               {32, 32, 16, 8, 4},
                               {32, 32, 16, 4, 4},
                               {16, 32, 16, 4, 4},
                               {16, 32, 32, 2, 4}}) {
    const int accumulators = tile.own_rows * tile.own_columns;
    for (const int teams : {1, 2, 3, 4, 6, 9, 12}) {
      const bool fits = teams * tile.owners() <= (accumulators > 32 ? 256 : 384) &&
                        fma_shared_bytes(tile, teams) <= task.target.shared_bytes;
      if (!fits || teams > chains) continue;
      const double loads = (tile.rows + tile.columns) / 4.0 / tile.owners();
      const double per_term =
          accumulators + (tile.own_rows + tile.own_columns) / 2.0 + costs.fma_copy_instructions * loads + 2;
      const double warps = teams * tile.owners() / 32.0;
      const double busy =
          tile.depth * warps *
          std::max(per_term / costs.fma_schedulers, (tile.own_rows + tile.own_columns) * costs.fma_shared_load);
      const double terms = teams == 1 ? depth : std::ceil(chains / teams) * chain_length;
      candidates.push_back(
          {format("fma {}, {} teams", tile.name(), teams),
           pipeline_cost(task, tile, terms, tile.depth * costs.fma_lone_warp * per_term + costs.fma_stage, busy),
           [=] { return fma_product(task, tile, teams); }});
    }
  }
  return candidates;
}

std::vector<Candidate> mma_candidates(const Task& task) {
  const Costs::Pipelined& costs = task.target.costs.pipelined;
  const Contraction& product = task.kernel.as<Contraction>();
  const std::int64_t step = schedule::instruction_depth(product.dtype);
  const double depth = task.estimate(ceildiv(product.channels, step) * step * product.tap_count());
  std::vector<Candidate> candidates;
  // These depths, like the costs, count 16-bit terms.
  for (TileShape tile : {TileShape{128, 32, 32, 32, 32},
                         {64, 64, 32, 32, 32},
                         {128, 128, 32, 64, 64},
                         {128, 64, 32, 32, 64},
                         {64, 32, 64, 16, 32},
                         {32, 32, 64, 16, 32},
                         {16, 32, 64, 16, 32}}) {
    const int most_stages = tile.depth == 32 ? 4 : 8;
    const double busy = std::max(tile.rows * tile.columns * tile.depth / costs.mma_products_per_cycle,
                                 (tile.rows + tile.columns) * tile.depth / costs.mma_loads_per_cycle);
    const double latency =
        costs.mma_stage +
        tile.depth / 16.0 *
            std::max(costs.mma_latency, tile.own_rows * tile.own_columns / costs.mma_lone_warp_results_per_cycle) +
        (tile.rows + tile.columns) * tile.depth / (32.0 * tile.owners());
    tile.depth = tile.depth * 2 / operand_bytes(task);
    const int budget = std::min(task.target.shared_bytes, 96 << 10);
    const int stages = std::clamp(
        std::min(budget / mma_stage_bytes(task, tile), static_cast<int>(depth) / tile.depth + 2), 2, most_stages);
    candidates.push_back({format("mma {}, {} stages", tile.name(), stages),
                          pipeline_cost(task, tile, depth, latency, busy),
                          [=] { return mma_product(task, tile, stages); }});
  }
  return candidates;
}

}  // namespace isobit::cuda
