// Matmul and convolution of 8-bit integers: how they are cut into blocks of rows and bands of columns.
#include <algorithm>
#include <array>
#include <optional>

#include "cpu/backend.hpp"
#include "cpu/narrow_products.hpp"
#include "cpu/pixel_table.hpp"
#include "cpu/requantisation.hpp"
#include "cpu/tile_program.hpp"

namespace isobit::cpu {
namespace {

using schedule::kBatchIndex;
using schedule::kColumnIndex;
using schedule::kRowIndex;

using Kind = schedule::Instruction::Kind;

constexpr TileAxes kAxes{kRowIndex, kColumnIndex};
constexpr std::int64_t kWidestBand = 256;

/// The only instruction that reads another, if that is a map `fn`; or else -1.
int sole_reader(const schedule::Program& program, int position, ir::Fn fn) {
  const auto reads = [&](const schedule::Instruction& reader) {
    return std::ranges::count(reader.operands, position) != 0;
  };
  const auto reader = std::ranges::find_if(program, reads);
  const bool is_sole = std::ranges::count_if(program, reads) == 1 && reader->kind == Kind::map && reader->fn == fn;
  return is_sole ? static_cast<int>(reader - program.begin()) : -1;
}

/// A kernel's program, where the sums start from minus the terms of `excess`, if that is not -1.
struct Finishing {
  schedule::Kernel kernel;
  bool takes_floats = false;
  int excess = -1;
};

/// Dynamic quantisation subtracts what its zero point adds to a column, and then wants floats. If the product does
/// both, no integer is left for the epilogue, which is much slower on those.
Finishing finishing_of(const schedule::Kernel& kernel) {
  Finishing result{kernel};
  schedule::Program& program = result.kernel.program;
  const std::vector<int> sums = schedule::instructions_of(kernel, Kind::accumulator);
  if (sums.empty()) return result;
  const int centred = sole_reader(program, sums[0], ir::Fn::sub);
  const int real = sole_reader(program, centred < 0 ? sums[0] : centred, ir::Fn::cast);
  const int excess = centred < 0 ? -1 : program[centred].operands[1];
  const bool by_row = excess >= 0 && (schedule::index_masks(kernel)[excess] >> unsigned{kRowIndex} & 1U) != 0;
  const bool is_int32 = program[sums[0]].dtype == DType::i32 && (centred < 0 || program[centred].dtype == DType::i32);
  if (is_int32 && real >= 0 && program[real].dtype == DType::f32 && !by_row) {
    program[sums[0]].dtype = DType::f32;
    program[real].operands = {sums[0]};
    if (excess >= 0) {
      result.excess = static_cast<int>(program.size());
      program.push_back({.kind = Kind::reduce, .dtype = DType::i32, .operands = {excess}});
    }
  }
  result.takes_floats = program[sums[0]].dtype == DType::f32;
  return result;
}

class IntegerProduct : public Kernel {
 public:
  IntegerProduct(const schedule::Kernel& kernel, const Finishing& finishing, const KernelOptions& options)
      : kernel_(kernel),
        product_(kernel.as<schedule::Contraction>()),
        isa_(options.isa),
        block_rows_(options.block_rows),
        width_(traits_of(isa_).panel_width_for(kernel.extents[kColumnIndex], true)),
        tile_size_(options.tile_size),
        as_floats_(finishing.takes_floats),
        requantisation_(options.epilogues_in_registers ? Requantisation::find(kernel, width_) : std::nullopt),
        epilogue_(finishing.kernel, schedule::stores_of(kernel), kAxes, options) {
    if (finishing.excess >= 0) excess_.emplace(finishing.kernel, std::vector{finishing.excess}, kAxes, options);
  }

  void run(const Invocation& invocation) const override {
    const std::int64_t batch = kernel_.extents[kBatchIndex].evaluate(invocation.symbols);
    const std::int64_t rows = kernel_.extents[kRowIndex].evaluate(invocation.symbols);
    const std::int64_t columns = kernel_.extents[kColumnIndex].evaluate(invocation.symbols);
    if (batch * rows * columns == 0) return;
    const std::int64_t groups = ceil_div(product_.channels.evaluate(invocation.symbols), schedule::kIntegerGroup);
    const std::int64_t panels = ceil_div(columns, width_);
    const std::int64_t panel_bytes = product_.tap_count() * groups * schedule::kIntegerGroup * width_;
    const Division division = divide(batch, rows, panels, panel_bytes, invocation.pool.size());
    const std::int64_t blocks = ceil_div(rows, division.rows), bands = ceil_div(panels, division.panels);
    const Pixels pixels(kernel_, invocation, 0);
    invocation.pool.run(batch * bands * blocks, [&](std::int64_t task, int number) {
      Worker& worker = invocation.workers[number];
      const std::int64_t first = task / blocks % bands * division.panels;
      const std::int64_t count = std::min(division.panels, panels - first);
      Tile tile;
      tile.index[kBatchIndex] = task / blocks / bands;
      tile.index[kRowIndex] = task % blocks * division.rows;
      tile.index[kColumnIndex] = first * width_;
      tile.rows = std::min(division.rows, rows - tile.index[kRowIndex]);
      tile.columns = std::min(count * width_, columns - first * width_);
      const std::int64_t row_bytes = width_ * (as_floats_ ? 4 : 8);
      char* sums = worker.sums.get<char>((requantisation_ ? 1 : tile.rows) * count * row_bytes);
      const auto* weights = static_cast<const std::int8_t*>(invocation.slots[product_.b]) +
                            (tile.index[kBatchIndex] * panels + first) * panel_bytes;
      const std::array<std::int32_t, kWidestBand> starts = starts_of(tile, invocation, worker);
      const void* const* table = pixels.locate(tile, worker).pixels;
      for (std::int64_t panel = 0; panel < count; ++panel) {
        Tile part = tile;
        part.index[kColumnIndex] += panel * width_;
        const Requantising steps = requantisation_ ? requantisation_->at(part, invocation) : Requantising{};
        isa_.narrow->multiply_integers({.a = table,
                                        .is_signed = product_.dtype == kQInt8,
                                        .b = weights + panel * panel_bytes,
                                        .rows = tile.rows,
                                        .taps = product_.tap_count(),
                                        .channel_groups = groups,
                                        .width = width_,
                                        .start = starts.data() + panel * width_,
                                        .requantising = requantisation_ ? &steps : nullptr,
                                        .as_floats = as_floats_,
                                        .result = sums + panel * row_bytes,
                                        .result_stride = count * width_});
      }
      if (!requantisation_) epilogue_.run_epilogue(tile, {sums, count * width_}, invocation, worker);
    });
  }

 private:
  /// The size of one task.
  struct Division {
    std::int64_t rows, panels;
  };

  [[nodiscard]] std::array<std::int32_t, kWidestBand> starts_of(const Tile& band, const Invocation& invocation,
                                                                Worker& worker) const {
    std::array<std::int32_t, kWidestBand> starts{};
    for (std::int64_t first = 0; excess_ && first < band.columns; first += tile_size_) {
      Tile row{band.index, 1, std::min(tile_size_, band.columns - first)};
      row.index[kColumnIndex] += first;
      const auto* terms = static_cast<const std::int64_t*>(excess_->run(row, invocation, worker, nullptr).data);
      std::transform(terms, terms + row.columns, starts.begin() + first,
                     [](std::int64_t x) { return static_cast<std::int32_t>(-x); });
    }
    return starts;
  }

  /// A band's weights stay in the second-level cache, and a task's sums near the first. The epilogue runs on whole rows
  /// of the band, which are long enough for vectors of bytes.
  [[nodiscard]] Division divide(std::int64_t batch, std::int64_t rows, std::int64_t panels, std::int64_t panel_bytes,
                                std::int64_t threads) const {
    constexpr std::int64_t kBandBytes = 256 << 10, kNarrowestBand = 64, kSums = 8 << 10;
    constexpr std::int64_t kWholeTiles = 24, kTasksPerThread = 4;
    const std::int64_t least = ceil_div(kNarrowestBand, width_);
    const std::int64_t most =
        std::clamp(kBandBytes / std::max<std::int64_t>(panel_bytes, 1), least, kWidestBand / width_);
    Division division{0, ceil_div(panels, ceil_div(panels, most))};
    division.rows = requantisation_ ? block_rows_
                                    : std::min(block_rows_, round_up(kSums / (division.panels * width_), kWholeTiles));
    const auto tasks = [&] { return batch * ceil_div(rows, division.rows) * ceil_div(panels, division.panels); };
    while (threads > 1 && tasks() < kTasksPerThread * threads) {
      if (division.panels > least) {
        division.panels = ceil_div(division.panels, std::int64_t{2});
      } else if (division.rows > kWholeTiles) {
        division.rows = std::max(division.rows - kWholeTiles, kWholeTiles);
      } else {
        break;
      }
    }
    return division;
  }

  const schedule::Kernel& kernel_;
  const schedule::Contraction& product_;
  const Isa& isa_;
  std::int64_t block_rows_, width_, tile_size_;
  bool as_floats_;
  std::optional<Requantisation> requantisation_;
  TileProgram epilogue_;
  std::optional<TileProgram> excess_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_integer_product(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<IntegerProduct>(kernel, finishing_of(kernel), options);
}

}  // namespace isobit::cpu
