// Matmul and convolution: how they are cut into blocks of rows and panels of columns.
#include <algorithm>
#include <cmath>
#include <mutex>

#include "cpu/backend.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/narrow_products.hpp"
#include "cpu/pixel_table.hpp"
#include "cpu/sparse_product.hpp"

namespace isobit::cpu {
namespace {

using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

constexpr Tile::Index kNoIndex{};

bool is_finite(const Tensor& weights) {
  if (weights.dtype == DType::f32)
    return std::all_of(weights.as<float>(), weights.as<float>() + weights.elements(),
                       [](float x) { return std::isfinite(x); });
  const unsigned exponent = weights.dtype == DType::f16 ? 0x7c00 : 0x7f80;
  return std::none_of(weights.as<std::uint16_t>(), weights.as<std::uint16_t>() + weights.elements(),
                      [=](unsigned bits) { return (bits & exponent) == exponent; });
}

/// Those that lie within one stride of the filter's end along every axis.
std::uint64_t leading_taps_of(const schedule::Contraction& product) {
  std::uint64_t mask = 0;
  for (std::int64_t tap = 0; tap < std::min<std::int64_t>(product.tap_count(), 64); ++tap) {
    bool leads = true;
    std::int64_t rest = tap;
    for (auto axis = std::ssize(product.taps) - 1; axis >= 0; rest /= product.taps[axis--])
      leads = leads && rest % product.taps[axis] + product.strides[axis] >= product.taps[axis];
    if (leads) mask |= std::uint64_t{1} << tap;
  }
  return mask;
}

class Contraction : public Kernel {
 public:
  Contraction(const schedule::Kernel& kernel, const KernelOptions& options, const schedule::Buffer& weights)
      : kernel_(kernel),
        product_(kernel.as<schedule::Contraction>()),
        isa_(options.isa),
        block_rows_(options.block_rows),
        width_(traits_of(isa_).panel_width_for(kernel.extents[kColumnIndex])),
        taps_(product_.tap_count()),
        size_(static_cast<std::int64_t>(size_of(weights.dtype))),
        leading_taps_(leading_taps_of(product_)),
        weights_(weights) {
    // Fewer rows than these would not keep the FMA units busy.
    if (taps_ > 1 && may_skip_zeros()) least_group_ = width_ >= 3 * isa_.lanes ? 4 : 6;
    if (product_.order.summation == ir::Summation::fma) {
      epilogue_.emplace(kernel, options);
    } else {
      hopper_epilogue_.emplace(kernel, schedule::stores_of(kernel), TileAxes{kRowIndex, kColumnIndex}, options);
    }
  }

  void run(const Invocation& invocation) const override {
    const auto size = [&](const Formula& formula) { return formula.evaluate(invocation.symbols, kNoIndex); };
    const std::int64_t batch = size(batch_), rows = size(rows_), columns = size(columns_);
    if (batch * rows * columns == 0) return;
    Work work{invocation, Pixels(kernel_, invocation, least_group_), columns, size(channels_),
              columns <= width_ ? 1 : ceil_div(columns, width_)};
    if (gains_from_sparsity(work, batch, rows)) {
      work.is_sparse = true;
      work.unit = SparseProduct::kColumns / width_;
    }
    const auto [blocks, bands, parts] = divide(work, batch, rows);
    // The step of a small recurrent layer has no time for more.
    if (batch * bands * blocks == 1)
      return run_block(work, {.rows = rows}, {0, work.panels, true}, invocation.workers[0]);
    const std::int64_t together = blocks / parts;
    invocation.pool.run(batch * bands * blocks, [&, blocks = blocks, bands = bands](std::int64_t task, int worker) {
      const std::int64_t block = task % (blocks * bands) / (together * bands) * together + task % together;
      const std::int64_t band = task / together % bands;
      Tile tile;
      tile.index[kBatchIndex] = task / blocks / bands;
      tile.index[kRowIndex] = block * rows / blocks;
      tile.rows = (block + 1) * rows / blocks - tile.index[kRowIndex];
      const auto start_of = [&](std::int64_t i) { return std::min(i * work.units() / bands * work.unit, work.panels); };
      run_block(work, tile, {start_of(band), start_of(band + 1), (block + 1) % together == 0},
                invocation.workers[worker]);
    });
  }

 private:
  struct Work {
    const Invocation& invocation;
    Pixels pixels;
    std::int64_t columns, channels, panels;
    bool is_sparse = false;
    /// The panels that are multiplied at once.
    std::int64_t unit = 1;

    [[nodiscard]] std::int64_t units() const { return unit == 1 ? panels : ceil_div(panels, unit); }
  };
  /// Panels that stay in the second-level cache from one block of rows to the next.
  struct Band {
    std::int64_t first, end;
    bool is_last_use;
  };
  struct Division {
    std::int64_t blocks, bands;
    /// Of the blocks. Tasks go through all bands for one part before the next.
    std::int64_t parts = 1;
  };

  /// Zero times a finite weight changes no sum but for the sign of a zero, which the sum's last step drops. The weights
  /// are read only when that first matters.
  [[nodiscard]] bool may_skip_zeros() const {
    if (product_.order.summation != ir::Summation::fma || product_.depthwise || weights_.data.data == nullptr)
      return false;
    std::call_once(weights_read_, [this] { weights_are_finite_ = is_finite(weights_.data); });
    return weights_are_finite_;
  }

  [[nodiscard]] bool gains_from_sparsity(const Work& work, std::int64_t batch, std::int64_t rows) const {
    // Cycles for one row of SparseProduct::kColumns on Zen 3.
    constexpr double kDenseTerm = 4.2, kSparseTerm = 4.35, kSlice = 50, kFinish = 30;
    // Fewer rows wait for their weights either way.
    constexpr std::int64_t kLeastRows = 16;
    if (isa_.multiply_sparse == nullptr || rows < kLeastRows || work.columns < SparseProduct::kColumns || !epilogue_ ||
        product_.depthwise || weights_.dtype != DType::f32 || SparseProduct::kColumns % width_ != 0 ||
        width_ < SparseProduct::kStrip)
      return false;
    const auto depth = static_cast<double>(taps_ * work.channels);
    const auto slices = static_cast<double>(taps_ * ceil_div(work.channels, SparseProduct::kLongestSlice));
    const double density = work.pixels.density(batch, images_.evaluate(work.invocation.symbols, kNoIndex));
    return density * depth * kSparseTerm + slices * kSlice + kFinish < depth * kDenseTerm && may_skip_zeros();
  }

  /// Whether each thread should keep its rows from layer to layer, although all must then read all the weights. Results
  /// that cross between the cores' caches cost several times as much as weights.
  [[nodiscard]] bool keeps_rows(const Work& work, std::int64_t rows, std::int64_t threads) const {
    constexpr std::int64_t kCrossingCost = 6;
    const std::int64_t weights = taps_ * work.channels * work.columns * size_;
    return threads * weights <= kCrossingCost * rows * (work.channels + work.columns) * std::int64_t{sizeof(float)};
  }

  [[nodiscard]] Division divide(const Work& work, std::int64_t batch, std::int64_t rows) const {
    constexpr std::int64_t kTasksPerThread = 4;
    constexpr std::int64_t kLeastTaskProducts = 1 << 16;
    constexpr std::int64_t kLeastRows = 24;
    constexpr std::int64_t kBandBytes = 256 << 10;
    constexpr std::int64_t kBlockBytes = 256 << 10;
    if (work.panels == 1 && rows <= std::min(block_rows_, kLeastRows)) return {1, 1};
    const std::int64_t depth = std::max<std::int64_t>(taps_ * work.channels, 1);
    const std::int64_t units = work.units(), width = work.unit * width_;
    const std::int64_t band = std::clamp<std::int64_t>(kBandBytes / (depth * width * size_), 1, units);
    // Neither a block's results nor its table of pixels should push the band out.
    const std::int64_t row_bytes = std::max<std::int64_t>(band * width * sizeof(float), taps_ * sizeof(void*));
    const std::int64_t most_rows = std::min(block_rows_, std::max(kLeastRows, kBlockBytes / row_bytes));
    Division division{ceil_div(rows, most_rows), ceil_div(units, band)};

    const std::int64_t threads = work.invocation.pool.size();
    if (threads == 1) return division;
    const double products = static_cast<double>(batch * rows * work.columns) * static_cast<double>(depth);
    const auto wanted = static_cast<std::int64_t>(
        std::min(static_cast<double>(kTasksPerThread * threads), products / kLeastTaskProducts));
    const auto tasks = [&] { return batch * division.blocks * division.bands; };
    if (batch == 1 && wanted >= threads && rows / threads >= kLeastRows && keeps_rows(work, rows, threads)) {
      division = {round_up(division.blocks, threads), division.bands, threads};
      while (tasks() < wanted && rows / (division.blocks + threads) >= 2 * kLeastRows) division.blocks += threads;
      while (tasks() < wanted && division.bands < units) ++division.bands;
      return division;
    }
    // Threads that share rows all read the input, and those that share panels all read the weights.
    const auto is_uneven = [&] { return tasks() > threads && tasks() < 4 * wanted && tasks() % threads != 0; };
    while (tasks() < wanted || is_uneven()) {
      const bool may_add_block = rows / (division.blocks + 1) >= kLeastRows;
      const bool may_add_band = division.bands < units;
      if (may_add_band && (!may_add_block || (rows < work.columns * taps_ && units >= threads))) {
        do ++division.bands;
        while (units % division.bands != 0);
      } else if (may_add_block) {
        ++division.blocks;
      } else {
        break;
      }
    }
    return division;
  }

  void run_block(const Work& work, Tile tile, Band band, Worker& worker) const {
    const std::int64_t depth = taps_ * work.channels;
    const std::int64_t panel_bytes = depth * width_ * size_;
    const char* b = static_cast<const char*>(work.invocation.slots[product_.b]) +
                    tile.index[kBatchIndex] * work.panels * panel_bytes;
    const PixelTable table = work.pixels.locate(tile, worker);
    const std::int64_t chain = std::min(depth, product_.order.chain_length);
    float* widened = weights_.dtype == DType::f32 ? nullptr : worker.widened.get<float>(chain * width_);
    ProductBlock block{
        .a = table.pixels,
        .b = nullptr,
        .result = worker.results.get<float>(tile.rows * (work.is_sparse ? 2 * SparseProduct::kColumns : pitch_)),
        .rows = tile.rows,
        .columns = 0,
        .taps = taps_,
        .channels = work.channels,
        .b_stride = width_,
        .result_stride = pitch_};
    std::span<const Finish> steps;
    if (epilogue_) steps = epilogue_->steps_for(tile, table.order, work.invocation, worker);
    std::int64_t panel = band.first;
    for (; work.is_sparse && panel < band.end && (panel + work.unit) * width_ <= work.columns; panel += work.unit) {
      block.b = b + panel * panel_bytes;
      isa_.multiply_sparse({block, product_.order.chain_length, block.result + tile.rows * SparseProduct::kColumns});
      for (std::int64_t i = 0; i < work.unit; ++i) {
        tile.index[kColumnIndex] = (panel + i) * width_;
        tile.columns = width_;
        finish_totals(block, block.result + i * tile.rows * width_, tile.index[kColumnIndex], steps);
        epilogue_->complete(tile, work.invocation, worker);
      }
    }
    for (; panel < band.end; ++panel) {
      tile.index[kColumnIndex] = panel * width_;
      block.columns = tile.columns = std::min(width_, work.columns - panel * width_);
      block.b = b + panel * panel_bytes;
      if (!epilogue_) {
        std::fill_n(block.result, tile.rows * pitch_, 0.0F);
        isa_.narrow->accumulate(block, ir::tensor_core_rule(product_.order.architecture, product_.dtype).value(),
                                product_.dtype == kFloat8 ? ir::kFloat8Chain : 0);
        hopper_epilogue_->run_epilogue(tile, {block.result, pitch_}, work.invocation, worker);
        continue;
      }
      const std::int64_t next = panel + 1 < band.end || band.is_last_use ? panel + 1 : band.first;
      const std::int64_t next_bytes = next < work.panels ? chain * width_ * size_ : 0;
      isa_.multiply(block, {product_.order.chain_length, table.group_ends, product_.depthwise, leading_taps_,
                            panel * width_, steps.data(), std::ssize(steps), b + next * panel_bytes, next_bytes,
                            weights_.dtype, widened, sliding_taps_});
      epilogue_->complete(tile, work.invocation, worker);
    }
  }

  /// Takes one panel's totals through the epilogue, as a product with no terms left.
  void finish_totals(ProductBlock block, float* totals, std::int64_t column, std::span<const Finish> steps) const {
    block.result = totals;
    block.columns = width_;
    block.taps = 0;
    isa_.multiply(block, {.chain_length = product_.order.chain_length,
                          .group_ends = &block.rows,
                          .depthwise = false,
                          .leading_taps = 0,
                          .column = column,
                          .finish = steps.data(),
                          .steps = std::ssize(steps),
                          .upcoming = nullptr,
                          .upcoming_bytes = 0,
                          .has_totals = true});
  }

  const schedule::Kernel& kernel_;
  const schedule::Contraction& product_;
  const Isa& isa_;
  std::int64_t block_rows_, width_, taps_, size_, least_group_ = 0;
  Formula batch_{kernel_.extents[kBatchIndex]}, rows_{kernel_.extents[kRowIndex]},
      columns_{kernel_.extents[kColumnIndex]}, channels_{product_.channels}, images_{product_.images};
  std::uint64_t leading_taps_;
  std::int64_t pitch_ = round_up(width_, isa_.lanes);
  std::int64_t sliding_taps_ = sliding_taps_of(product_);
  const schedule::Buffer& weights_;
  mutable std::once_flag weights_read_;
  mutable bool weights_are_finite_ = false;
  std::optional<Epilogue> epilogue_;
  std::optional<TileProgram> hopper_epilogue_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_contraction(const schedule::Kernel& kernel, const KernelOptions& options,
                                            const schedule::Buffer& weights) {
  return std::make_unique<Contraction>(kernel, options, weights);
}

}  // namespace isobit::cpu
