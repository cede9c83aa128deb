// Pointwise kernels: how their indices are cut into tiles.
#include <algorithm>
#include <bit>

#include "cpu/concatenations.hpp"
#include "cpu/tile_program.hpp"
#include "cpu/tiling.hpp"

namespace isobit::cpu {
namespace {

using schedule::Instruction;

/// The last index runs along the columns, unless it is very short. The rows take the index along which a load is
/// adjacent, if that is another one: a transposition then reads and writes whole cache lines.
TileAxes pointwise_axes(const schedule::Kernel& kernel) {
  constexpr std::int64_t kShortestRow = 8;
  const int last = static_cast<int>(kernel.extents.size()) - 1;
  const auto length = [](const Expr& extent) { return extent.bounds().low; };
  if (last > 0 && kernel.extents[last].bounds().high < kShortestRow) {
    const auto longest = std::ranges::max_element(kernel.extents.begin(), kernel.extents.end() - 1, {}, length);
    return {last, static_cast<int>(longest - kernel.extents.begin())};
  }
  for (const Instruction& instruction : kernel.program) {
    if (instruction.kind != Instruction::Kind::load || !instruction.offset.uses_index(last)) continue;
    for (int index = 0; index < last; ++index) {
      if (instruction.offset.stride_of(index) == Expr(1)) return {index, last};
    }
  }
  return {last - 1, last};
}

/// Whether some access is adjacent along the rows rather than along the columns.
bool transposes(const schedule::Kernel& kernel, TileAxes axes) {
  return axes.row >= 0 && std::ranges::any_of(kernel.program, [&](const Instruction& instruction) {
           return instruction.offset.uses_index(axes.column) && instruction.offset.stride_of(axes.row) == Expr(1);
         });
}

class PointwisePart {
 public:
  PointwisePart(const schedule::Kernel& kernel, const KernelOptions& options)
      : extents_(kernel.extents),
        tile_size_(options.tile_size),
        axes_(pointwise_axes(kernel)),
        rows_worth_having_(transposes(kernel, axes_) ? 16 : 1),
        program_(kernel, schedule::stores_of(kernel), axes_, options),
        smallest_tile_(std::min(tile_size_, program_.widest())) {}

  void run(const Invocation& invocation) const {
    constexpr std::int64_t kTilesPerTask = 16, kTasksPerThread = 4;
    Tiling tiling(extents_, invocation.symbols);
    const std::int64_t all_rows = tiling.extent(axes_.row), all_columns = tiling.extent(axes_.column);
    if (const std::int64_t count = tiling.count();
        count > 0 && count == all_rows * all_columns && count <= smallest_tile_)
      return program_.run_in_pieces({.rows = all_rows, .columns = all_columns}, invocation, invocation.workers[0]);
    const std::int64_t share = tiling.count() / (kTasksPerThread * (invocation.pool.size() - 1) + 1);
    const std::int64_t elements = std::clamp(share, tile_size_, kTilesPerTask * tile_size_);
    const std::int64_t least_rows =
        std::bit_ceil<std::uint64_t>(std::min(tiling.extent(axes_.row), rows_worth_having_));
    const std::int64_t widest =
        std::min(program_.widest(), static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(elements)));
    const std::int64_t rows = elements / tiling.cut(axes_.column, widest / least_rows);
    tiling.cut(axes_.row, rows / least_rows * least_rows);
    invocation.pool.run(tiling.count(), [&](std::int64_t number, int worker) {
      Tile tile = tiling.start_of(number);
      tile.rows = tiling.length(tile, axes_.row);
      tile.columns = tiling.length(tile, axes_.column);
      program_.run_in_pieces(tile, invocation, invocation.workers[worker]);
    });
  }

 private:
  Shape extents_;
  std::int64_t tile_size_;
  TileAxes axes_;
  std::int64_t rows_worth_having_;
  TileProgram program_;
  /// No more elements than these are one task, which needs no pool.
  std::int64_t smallest_tile_;
};

class Pointwise : public Kernel {
 public:
  Pointwise(const schedule::Kernel& kernel, const KernelOptions& options) {
    for (const schedule::Kernel& part : split_at_concatenations(kernel)) parts_.emplace_back(part, options);
  }

  void run(const Invocation& invocation) const override {
    for (const PointwisePart& part : parts_) part.run(invocation);
  }

 private:
  std::vector<PointwisePart> parts_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_pointwise(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Pointwise>(kernel, options);
}

}  // namespace isobit::cpu
