// The variants of products by wgmma and TMA.
#include <algorithm>
#include <cmath>
#include <memory>

#include "base/text.hpp"
#include "cuda/product.hpp"
#include "schedule/indexing.hpp"
#include "schedule/traits.hpp"

namespace isobit::cuda {
namespace {

using schedule::Contraction;
using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

struct Configuration {
  TileShape tile;
  int teams, cluster;
  /// How many blocks the registers of a multiprocessor must suffice for.
  int resident;
  /// At the typical sizes no multiprocessor has more than one tile. Such a kernel is slow at far larger ones.
  bool single_wave = false;
  /// The ring has `stages`, and a stage `slices` of the tile's depth.
  int stages = 0, slices = 1;
  /// The taps of a filter's row that share one load of their pixels, and the pixels from one of them to the next.
  int sharing_taps = 1, tap_distance = 0;
  DType dtype = DType::f16;
  /// The slices of weights that stay in shared memory: none, or all.
  int kept_slices = 0;

  [[nodiscard]] int row_bytes() const { return tile.depth * static_cast<int>(size_of(dtype)); }
  [[nodiscard]] int warpgroups() const { return teams * tile.owners(); }
  [[nodiscard]] int accumulators() const {
    // In float8, the totals and one slab's chain.
    return (std::max(tile.own_rows, 64) + (dtype == kFloat8 ? 64 : 0)) * tile.own_columns / 128;
  }
  [[nodiscard]] int boxes() const { return slices / sharing_taps; }
  [[nodiscard]] int box_rows() const { return tile.rows + (sharing_taps - 1) * tap_distance; }
  [[nodiscard]] int stage_bytes() const {
    return (static_cast<int>(round_up(box_rows(), 8)) * boxes() + (kept_slices > 0 ? 0 : tile.columns * slices)) *
           row_bytes();
  }
  /// With their barrier.
  [[nodiscard]] int kept_bytes() const { return kept_slices > 0 ? kept_slices * tile.columns * row_bytes() + 8 : 0; }
  /// An instruction reads 64 rows, which may reach beyond the last slice.
  [[nodiscard]] int overhang_bytes() const { return std::max(64 - tile.rows - tile.columns, 0) * row_bytes(); }
  /// Four warpgroups, or two with many accumulators, need the registers that the producer's warpgroup gives up.
  [[nodiscard]] bool lends_registers() const {
    return warpgroups() == 4 || (warpgroups() == 2 && resident == 1 && accumulators() > 64);
  }
  [[nodiscard]] int threads() const { return 128 * warpgroups() + (lends_registers() ? 128 : 64); }
  /// A multiprocessor's registers are split four ways, and so are its warps.
  [[nodiscard]] int registers() const {
    return lends_registers()
               ? (warpgroups() == 4 ? 112 : 232)
               : std::min(255, static_cast<int>(512 / ceil_div(std::int64_t{resident} * threads() / 32, 4)) / 8 * 8);
  }
  [[nodiscard]] int spare_registers() const {
    return registers() - accumulators() - (accumulators() > 128 || warpgroups() == 4 ? 24 : 40);
  }
};

constexpr int kBarrierBytes = 16;

/// The left operand as TMA takes it, but for its box; nothing if TMA cannot.
std::optional<TensorMapSpec> input_map(const schedule::Kernel& kernel) {
  const Contraction& product = kernel.as<Contraction>();
  const int rank = static_cast<int>(product.taps.size());
  const std::optional<Expr> batch_stride = product.a.offset.stride_of(kBatchIndex);
  const bool has_groups = rank > 0 && kernel.extents[kBatchIndex] != 1;
  if (!batch_stride || rank > 3 || (has_groups && product.images != 1) || product.channels.bounds().low < 1)
    return std::nullopt;
  TensorMapSpec map{.slot = product.a.slot,
                    .offset = product.a.offset.with_index(kBatchIndex, 0),
                    .sizes = {product.channels},
                    .strides = {},
                    .box = {},
                    .dtype = product.dtype};
  bool reachable = true;
  const auto add_axis = [&](const Expr& size, const Expr& stride) {
    map.sizes.push_back(size);
    map.strides.push_back(size == 1 ? 16 : stride);
    reachable = reachable && map.strides.back() != 0 && map.strides.back().is_nonnegative();
  };
  // The corners and the taps' distances have this many bits.
  const std::int64_t reach = rank == 1 ? 1 << 14 : rank == 2 ? 1 << 7 : 1 << 4;
  for (int axis = rank - 1; axis >= 0; --axis) {
    add_axis(product.in_space[axis], product.a.strides[axis + 1]);
    const std::int64_t stride = product.strides[axis];
    map.lower.push_back(-product.padding[axis]);
    map.upper.push_back(map.lower.back() + (product.out_space[axis] - 1) * stride - (product.in_space[axis] - 1));
    map.steps.push_back(stride);
    for (const Expr& corner : {map.lower.back(), map.upper.back()}) {
      const Bounds bounds = corner.tight_bounds();
      reachable = reachable && bounds.low >= -reach && bounds.high < reach;
    }
    reachable = reachable && stride <= 8 && (product.taps[axis] - 1) * product.dilations[axis] < reach;
  }
  if (!has_groups) add_axis(product.images, product.a.strides[0]);
  if (rank == 0 || has_groups) add_axis(kernel.extents[kBatchIndex], *batch_stride);
  return reachable ? std::optional(map) : std::nullopt;
}

/// The same convolution of one image, whose outermost axis runs over the images. That leaves TMA's axis of images to
/// the groups, so it gives zeros after a group's last channel.
schedule::Kernel with_images_as_axis(schedule::Kernel kernel) {
  auto& product = std::get<Contraction>(kernel.work);
  for (Shape* space : {&product.in_space, &product.out_space}) space->insert(space->begin(), product.images);
  for (Shape* shape : {&product.padding, &product.a.strides}) shape->insert(shape->begin(), 0);
  for (Ints* steps : {&product.taps, &product.strides, &product.dilations}) steps->insert(steps->begin(), 1);
  product.images = 1;
  return kernel;
}

/// How many neighbouring taps of a filter's row can share one strip of pixels.
int sharing_taps(const Task& task) {
  constexpr int kMostTaps = 7;
  constexpr std::int64_t kMostBytes = 2048, kLargestHalo = 64;
  const Contraction& product = task.kernel.as<Contraction>();
  if (product.taps.empty() || product.strides.back() != 1 || !product.channels.constant()) return 1;
  for (int taps = kMostTaps; taps > 1; --taps) {
    const std::int64_t halo = (taps - 1) * product.dilations.back();
    if (product.taps.back() % taps == 0 && taps * product.channels.bounds().high * operand_bytes(task) <= kMostBytes &&
        halo <= kLargestHalo && task.estimate(product.out_space.back()) >= 3.0 * static_cast<double>(halo))
      return taps;
  }
  return 1;
}

/// The same convolution with more pixels at the end of each line, which it does not store. The rows of a tile then
/// read consecutive pixels at each of `taps` neighbouring taps, also across lines.
schedule::Kernel with_halo(schedule::Kernel kernel, int taps) {
  auto& product = std::get<Contraction>(kernel.work);
  const Expr width = product.out_space.back();
  const std::int64_t halo = (taps - 1) * product.dilations.back();
  product.out_space.back() = width + halo;
  kernel.extents[kRowIndex] = product.images * isobit::product(product.out_space);
  const Expr row = Expr::index(kRowIndex, kernel.extents[kRowIndex]);
  const Expr line = floordiv(row, width + halo);
  const Expr position = row - line * (width + halo);
  const Expr stored_row = line * width + min(position, width - 1);
  for (schedule::Instruction& instruction : kernel.program) {
    instruction.offset = instruction.offset.with_index(kRowIndex, stored_row);
    for (Expr& guard : instruction.guards) guard = guard.with_index(kRowIndex, stored_row);
    if (instruction.kind == schedule::Instruction::Kind::store) instruction.guards.push_back(width - 1 - position);
  }
  return kernel;
}

TensorMapSpec weight_map(const schedule::Kernel& kernel, const Configuration& config) {
  const Contraction& product = kernel.as<Contraction>();
  const std::int64_t step = schedule::instruction_depth(product.dtype);
  const Expr channels = ceildiv(product.channels, step) * step;
  const Expr rows =
      kernel.extents[kBatchIndex] * ceildiv(kernel.extents[kColumnIndex], schedule::kRowGroup) * schedule::kRowGroup;
  return {.slot = product.b,
          .offset = 0,
          .sizes = {channels, product.tap_count(), rows},
          .strides = {channels, channels * product.tap_count()},
          .box = {config.tile.depth, 1, config.tile.columns / config.cluster},
          .dtype = product.dtype};
}

/// The terms that are multiplied of each tap's last slice. The rest of it is zeros.
std::int64_t last_depth(const Contraction& product, int depth) {
  return (round_up(product.channels.constant().value_or(depth), schedule::instruction_depth(product.dtype)) - 1) %
             depth +
         1;
}

/// How many stages fit. A light block of a single wave leaves a fifth of the memory to the kernels around it.
int room_for_stages(const Task& task, const Configuration& config) {
  const int bytes = config.single_wave && config.resident > 1 ? task.target.shared_bytes / 5 * 4
                                                              : task.target.shared_bytes_each(config.resident);
  return (bytes - config.overhang_bytes() - config.kept_bytes()) / (config.stage_bytes() + kBarrierBytes);
}

/// A small tile waits longer at a stage's barriers than it multiplies, so its stages take several slices.
int slices_for(const Task& task, Configuration config, int all_slices) {
  constexpr int kMostSlices = 4;
  constexpr int kLargestStage = 36 << 10;
  if (!task.kernel.as<Contraction>().channels.constant() || config.dtype == kFloat8) return 1;
  for (config.slices = kMostSlices; config.slices > 1; --config.slices) {
    if (all_slices % config.slices == 0 && config.stage_bytes() <= kLargestStage &&
        room_for_stages(task, config) >= (config.single_wave ? 3 : 4))
      break;
  }
  return config.slices;
}

/// The kernel skips the zeros at a tap's end only where it needs no branch within a stage to find them.
std::int64_t multiplied_depth(const Contraction& product, const Configuration& config) {
  const int depth = config.tile.depth;
  const std::int64_t chunks = ceil_div(product.channels.constant().value_or(depth), std::int64_t{depth});
  return config.slices == 1 || config.slices % chunks == 0 ? last_depth(product, depth) : depth;
}

Variant generate(const Task& task, const Configuration& config, TensorMapSpec input) {
  Source source(task);
  add_contraction(source, config.tile, config.stages);
  add_epilogue(source, 8, std::max(config.tile.own_rows / 32, 2), config.spare_registers());
  source.add_constant("kLastDepth", multiplied_depth(task.kernel.as<Contraction>(), config));
  source.use_wgmma(config.tile.own_columns);
  source.add_constant("kSlices", config.slices);
  source.add_constant("kBoxes", config.boxes());
  source.add_constant("kTapDistance", config.tap_distance);
  source.add_constant("kKeptSlices", config.kept_slices);
  source.add_constant("kTeams", config.teams);
  source.add_constant("kCluster", config.cluster);
  source.add_constant("kLendRegisters", config.lends_registers() ? 1 : 0);
  input.box = {config.tile.depth, config.box_rows()};
  if (input.steps.empty()) input.box.push_back(1);
  const int shared_bytes =
      config.stages * (config.stage_bytes() + kBarrierBytes) + config.overhang_bytes() + config.kept_bytes();
  return source.finish(
      "product_wgmma",
      {.threads = config.threads(),
       .shared_bytes = shared_bytes,
       .blocks = tile_count(task.kernel, config.tile, config.cluster) * config.cluster,
       .resident_blocks = shared_bytes <= task.target.shared_bytes_each(config.resident) ? config.resident : 1,
       .cluster = config.cluster,
       .maps = {input, weight_map(task.kernel, config)},
       .spreads = true},
      config.resident);
}

/// Cycles, from the rates of a multiprocessor's tensor cores, its shared memory and its path to the second-level cache.
double cost_of(const Task& task, const Configuration& config, double slices, double tiles) {
  const Costs::Hopper& costs = task.target.costs.hopper;
  const TileShape& tile = config.tile;
  const double waves = std::ceil(tiles / task.target.multiprocessors);
  const double busy = std::min(tiles / task.target.multiprocessors, 1.0);
  const Contraction& product = task.kernel.as<Contraction>();
  const double unused =
      static_cast<double>((tile.depth - multiplied_depth(product, config)) * product.tap_count()) / slices;
  const int across = tile.columns / tile.own_columns;
  const bool waits_for_chains = config.dtype == kFloat8 && tile.owners() * config.resident == 1;
  const double multiply = (waits_for_chains ? costs.lone_chains : 1) * (tile.depth - unused) * operand_bytes(task) /
                          32.0 * std::max(tile.rows / 64, 1) *
                          std::max(tile.columns / 2.0, (64 * across + tile.columns) / 4.0);
  const double weight_row_bytes = std::max<double>(config.row_bytes(), costs.least_row_bytes);
  const double row_bytes = schedule::is_multiple(product.a.strides.back() * operand_bytes(task), 32)
                               ? weight_row_bytes
                               : costs.straddling_row_bytes;
  const double received = config.box_rows() * row_bytes / config.sharing_taps +
                          (config.kept_slices > 0 ? 0 : tile.columns * weight_row_bytes);
  const double traffic = busy * (config.cluster == 1 ? 1 : costs.cluster_traffic);
  const double load = received * std::max(1 / costs.bytes_per_cycle, traffic / costs.bytes_per_cycle_when_busy);
  const double main_loop = slices * (std::max({multiply, load, costs.stage / config.slices}) +
                                     costs.exposed_load * std::min(multiply, load) + costs.slice);
  // More warps hide the latencies of a single wave, and those of an activation.
  const bool has_activation = std::ranges::any_of(task.kernel.program, [](const schedule::Instruction& instruction) {
    return instruction.kind == schedule::Instruction::Kind::map && ir::needs_floats(instruction.fn);
  });
  const bool shares_epilogue = tile.owners() > 1 && (config.single_wave || (config.teams > 1 && has_activation));
  const double epilogue = costs.epilogue_start + std::max(tile.rows, 64) * tile.columns * epilogue_cycles(task) *
                                                     (shares_epilogue ? costs.shared_epilogue : 1);
  const bool overlaps = config.teams > 1 || config.resident > 1;
  const double steady = overlaps
                            ? std::max(main_loop, epilogue) + costs.exposed_by_turns * std::min(main_loop, epilogue)
                            : main_loop + costs.exposed_epilogue * epilogue;
  return costs.start + config.kept_bytes() / costs.bytes_per_cycle + (config.cluster > 1 ? costs.cluster_start : 0) +
         (config.resident == 1 ? costs.lone_block_start : 0) + main_loop + epilogue + (waves - 1) * steady;
}

/// A slice holds one tap's channels, or 128 bytes of them. That is one chain of float8.
int slice_depth(double channels, int size) {
  static_assert(ir::kFloat8Chain == 128);
  return (channels * size <= 32 ? 32 : channels * size <= 64 ? 64 : 128) / size;
}

/// `form` is the task's kernel, rearranged. For several `sharing_taps` it has their halo.
void add_candidates(const Task& whole, const schedule::Kernel& form, int sharing_taps,
                    std::vector<Candidate>& candidates) {
  constexpr int kMostStages = 16, kMostKeptTiles = 8, kMostKeptSlices = 64;
  const bool haloed = sharing_taps > 1;
  const auto kernel = std::make_shared<const schedule::Kernel>(form);
  const Task task{whole.plan, *kernel, whole.target, whole.typical};
  const std::optional<TensorMapSpec> input = input_map(task.kernel);
  if (!input) return;
  const Contraction& product = task.kernel.as<Contraction>();
  const double channels = task.estimate(product.channels);
  const int depth = slice_depth(channels, operand_bytes(task));
  const double slices = std::ceil(channels / depth) * static_cast<double>(product.tap_count());

  const auto add = [&](Configuration config) {
    const double tiles = task.estimate(tile_count(task.kernel, config.tile, config.cluster)) * config.cluster;
    const double waves = std::ceil(tiles / task.target.multiprocessors);
    config.single_wave = waves == 1;
    config.dtype = product.dtype;
    if (config.kept_slices > 0 && (config.cluster > 1 || waves < 2 * config.resident)) return;
    if (haloed) {
      if (config.tile.rows < 64) return;
      config.sharing_taps = sharing_taps;
      config.tap_distance = static_cast<int>(product.dilations.back());
      config.slices = config.sharing_taps * static_cast<int>(std::ceil(channels / depth));
    }
    // Tiles of 256 by 160 suit widths such as 640 and 1,152, which tiles of 128 or 256 columns share out badly.
    const int most_accumulators = config.dtype == kFloat8                        ? 192
                                  : config.teams == 1 && config.tile.rows == 256 ? 160
                                                                                 : 128;
    if (config.accumulators() > most_accumulators || config.spare_registers() < 16 || room_for_stages(task, config) < 3)
      return;
    const bool is_thin = config.tile.rows < 32 || config.tile.own_columns < config.tile.columns;
    if (config.single_wave ? config.teams > 1 : is_thin) return;
    if (config.cluster > 1 && task.estimate(task.kernel.extents[kRowIndex]) <= config.tile.rows) return;
    if (!haloed) config.slices = slices_for(task, config, static_cast<int>(slices));
    const double steps = slices / config.slices * std::ceil(waves / config.resident);
    config.stages = std::clamp(static_cast<int>(std::min(steps, 1.0 * kMostStages)), 2, room_for_stages(task, config));
    candidates.push_back(
        {format("{}{}{} {}, {} stages of {}, {} teams, clusters of {}, {} resident", haloed ? "strips" : "wgmma",
                config.kept_slices > 0 ? "+weights" : "", config.warpgroups() == 4 ? "4" : "", config.tile.name(),
                config.stages, config.slices, config.teams, config.cluster, config.resident),
         cost_of(task, config, slices, tiles),
         [task, config, input, kernel] { return generate(task, config, *input); }});
  };
  const bool is_exact = product.order.summation == ir::Summation::exact;
  // In 16 bits that pays only for a filter that is applied to very many pixels.
  const bool reuses_weights = is_half(product.dtype) && product.tap_count() > 1 &&
                              task.estimate(task.kernel.extents[kRowIndex]) >= 1024.0 * task.target.multiprocessors;
  const bool can_keep = (is_exact || reuses_weights) && product.channels.constant() &&
                        task.kernel.extents[kBatchIndex] == 1 && slices <= kMostKeptSlices;
  const auto consider = [&](Configuration config) {
    add(config);
    config.kept_slices = static_cast<int>(slices);
    const std::int64_t columns = task.kernel.extents[kColumnIndex].bounds().high;
    if (can_keep && tiles_across_band(task, config.tile) == 0 &&
        columns <= std::int64_t{kMostKeptTiles} * config.tile.columns)
      add(config);
  };
  for (int columns = 32; columns <= 256 && columns < task.estimate(task.kernel.extents[kColumnIndex]) + 32;
       columns += 32) {
    for (const int cluster : {1, 2}) {
      const auto tile = [&](int rows, int own_rows) { return TileShape{rows, columns, depth, own_rows, columns}; };
      if (cluster == 1 && columns == 32) consider({tile(16, 16), 1, cluster, 2});
      if (cluster == 1 && columns <= 128) consider({tile(32, 32), 1, cluster, 2});
      if (cluster == 1 && (columns == 64 || columns == 128)) {
        for (const int rows : {32, 64}) consider({{rows, columns, depth, rows, columns / 2}, 1, cluster, 2});
      }
      consider({tile(64, 64), 1, cluster, 2});
      consider({tile(64, 64), 2, cluster, 1});
      consider({tile(128, 64), 1, cluster, 2});
      consider({tile(128, 64), 1, cluster, 1});
      consider({tile(128, 128), 2, cluster, 1});
      consider({tile(256, 128), 1, cluster, 1});
      // Integer sums take half as long, and leave the epilogue to bound the kernel. More warps hide its latencies.
      if (is_exact) consider({tile(128, 64), 2, cluster, 1});
      if (haloed) consider({tile(256, 256), 2, cluster, 1});
    }
  }
}

}  // namespace

std::vector<Candidate> wgmma_candidates(const Task& task) {
  std::vector<Candidate> candidates;
  if (!task.target.has_wgmma() && task.kernel.as<Contraction>().dtype != kFloat8) return candidates;
  const bool has_groups = !task.kernel.as<Contraction>().taps.empty() && task.kernel.extents[kBatchIndex] != 1;
  const schedule::Kernel form = has_groups ? with_images_as_axis(task.kernel) : task.kernel;
  add_candidates(task, form, 1, candidates);
  if (const int taps = sharing_taps(task); taps > 1) add_candidates(task, with_halo(form, taps), taps, candidates);
  return candidates;
}

}  // namespace isobit::cuda
