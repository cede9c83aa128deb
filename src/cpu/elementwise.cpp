// Pointwise kernels and reductions: how their indices are cut into tiles.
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
        program_(kernel, schedule::stores_of(kernel), axes_, options) {}

  void run(const Invocation& invocation) const {
    constexpr std::int64_t kTilesPerTask = 16, kTasksPerThread = 4;
    Tiling tiling(extents_, invocation.symbols);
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

/// The terms of a sum that are worth keeping for the stores, as a softmax's exponentials are; or -1.
int costly_terms(const schedule::Kernel& kernel, const std::vector<int>& stores) {
  const std::vector<bool> needed = schedule::needed_for(kernel.program, stores);
  const std::vector<std::uint32_t> masks = schedule::index_masks(kernel);
  for (const int sum : schedule::instructions_of(kernel, Instruction::Kind::reduce)) {
    const int term = kernel.program[sum].operands[0];
    const Instruction& instruction = kernel.program[term];
    if (needed[term] && instruction.kind == Instruction::Kind::map && ir::has_coarse_form(instruction.fn) &&
        compute_type(instruction.dtype) == DType::f32 && masks[term] + 1 == 1U << kernel.extents.size())
      return term;
  }
  return -1;
}

/// A task takes some values of the last kept index, its lanes, through every reduction and then through the stores.
/// Positions come in aligned chunks of a power of two, each of which is a whole subtree of the sum.
class Reduction : public Kernel {
 public:
  Reduction(const schedule::Kernel& kernel, const KernelOptions& options)
      : kernel_(kernel),
        options_(options),
        position_(static_cast<int>(kernel.extents.size()) - 1),
        along_columns_(schedule::reduces_adjacent_elements(kernel)) {
    const TileAxes axes = along_columns_ ? TileAxes{position_ - 1, position_} : TileAxes{position_, position_ - 1};
    const std::vector<int> per_element = schedule::reduction_stores(kernel, true);
    const std::vector<int> per_lane = schedule::reduction_stores(kernel, false);
    for (const int i : schedule::instructions_of(kernel, Instruction::Kind::reduce)) {
      const Instruction& instruction = kernel.program[i];
      const Tensor identity = Tensor::allocate(instruction.dtype, {});
      if (instruction.value.dtype == DType::boolean) set_integer(identity, 0, integer_at(instruction.value, 0));
      stages_.push_back({i, TileProgram(kernel, {i}, axes, options),
                         instruction.value.dtype == DType::boolean ? identity : instruction.value,
                         options.isa.map(instruction.fn, instruction.dtype, instruction.dtype),
                         options.isa.tree(instruction.fn, instruction.dtype, along_columns_)});
    }
    kept_ = costly_terms(kernel, per_element);
    if (!per_element.empty()) element_stores_.emplace(kernel, per_element, axes, options, std::vector{kept_});
    if (!per_lane.empty()) lane_stores_.emplace(kernel, per_lane, axes, options);
  }

  void run(const Invocation& invocation) const override {
    constexpr std::int64_t kLeastChunk = 16;
    const std::int64_t length = kernel_.extents.back().evaluate(invocation.symbols);
    Tiling tiling(std::span(kernel_.extents).first(position_), invocation.symbols);
    const std::int64_t room = along_columns_
                                  ? options_.tile_size / std::clamp<std::int64_t>(length, 1, options_.tile_size)
                                  : options_.tile_size / kLeastChunk;
    const std::int64_t lanes = tiling.cut(position_ - 1, room);
    const auto chunk = static_cast<std::int64_t>(
        along_columns_ ? options_.tile_size : std::bit_floor<std::uint64_t>(options_.tile_size / lanes));
    invocation.pool.run(tiling.count(), [&](std::int64_t number, int worker) {
      const Tile start = tiling.start_of(number);
      run_task({start, tiling.length(start, position_ - 1), length, chunk, invocation, invocation.workers[worker]});
    });
  }

 private:
  struct Stage {
    int instruction;
    TileProgram terms;
    Tensor identity;
    MapLoop combine;
    TreeLoop tree;
  };
  struct Task {
    Tile start;
    std::int64_t lanes, length, chunk;
    const Invocation& invocation;
    Worker& worker;
  };

  static constexpr std::int64_t kWidestValue = 8;
  static constexpr std::int64_t kDeepestTree = 48;
  static constexpr std::int64_t kChunksPerPoll = 64;

  [[nodiscard]] Tile tile_at(const Task& task, std::int64_t first, std::int64_t count) const {
    Tile tile{task.start.index, along_columns_ ? task.lanes : count, along_columns_ ? count : task.lanes};
    tile.index[position_] = first;
    return tile;
  }

  [[nodiscard]] std::int64_t kept_stride(const Task& task) const { return along_columns_ ? task.length : task.lanes; }
  [[nodiscard]] float* kept_terms(const Task& task, std::int64_t first) const {
    return task.worker.terms.get<float>(task.lanes * task.length) + first * (along_columns_ ? 1 : task.lanes);
  }

  void run_task(const Task& task) const {
    Rows* given = task.worker.pointers.get<Rows>(std::ssize(kernel_.program));
    const std::int64_t pitch = task.lanes * kWidestValue;
    // The stages' totals, and after the current one its unfinished subtrees.
    char* total = task.worker.results.get<char>((std::ssize(stages_) + kDeepestTree) * pitch);
    for (const Stage& stage : stages_) {
      reduce(stage, task, given, total);
      given[stage.instruction] = {total, along_columns_ ? 1 : 0};
      total += pitch;
    }
    if (lane_stores_) lane_stores_->run(tile_at(task, 0, 1), task.invocation, task.worker, given);
    for (std::int64_t first = 0; element_stores_ && first < task.length; first += task.chunk) {
      if (kept_ >= 0) given[kept_] = {kept_terms(task, first), kept_stride(task)};
      element_stores_->run(tile_at(task, first, std::min(task.chunk, task.length - first)), task.invocation,
                           task.worker, given);
    }
  }

  void reduce(const Stage& stage, const Task& task, const Rows* given, char* stack) const {
    const Instruction& instruction = kernel_.program[stage.instruction];
    const std::int64_t pitch = task.lanes * kWidestValue;
    std::int64_t depth = 0;
    const auto merge_top = [&] {
      char* left = stack + (--depth - 1) * pitch;
      const std::array<Rows, 2> operands{{{left, 0}, {left + pitch, 0}}};
      stage.combine(left, operands.data(), 1, task.lanes);
    };
    const auto push_identity = [&] {
      options_.isa.load(stage.identity.dtype)(stack + depth++ * pitch, stage.identity.data, 0, task.lanes);
    };
    for (std::int64_t first = 0, number = 0; first < task.length; first += task.chunk, ++number) {
      if (number % kChunksPerPoll == kChunksPerPoll - 1) poll_interrupt();
      const std::int64_t count = std::min(task.chunk, task.length - first);
      const Rows terms = stage.terms.run(tile_at(task, first, count), task.invocation, task.worker, given);
      if (instruction.operands[0] == kept_) {
        const Tile tile = tile_at(task, first, count);
        options_.isa.copy(kept_terms(task, first), {kept_stride(task), 1}, static_cast<const float*>(terms.data),
                          {terms.stride, 1}, tile.rows, tile.columns);
      }
      fold(stage, task, terms, count, stack + depth++ * pitch);
      for (int carries = std::countr_one<std::uint64_t>(number); carries > 0; --carries) merge_top();
    }
    while (depth > 1) merge_top();
    push_identity();
    if (depth > 1) merge_top();
  }

  /// The tree over one chunk, for each lane.
  void fold(const Stage& stage, const Task& task, Rows terms, std::int64_t count, char* result) const {
    char* scratch = task.worker.operands.get<char>((options_.tile_size + kWidestVector) * kWidestValue);
    stage.tree(result, terms, along_columns_ ? task.lanes : count, along_columns_ ? count : task.lanes, scratch);
  }

  const schedule::Kernel& kernel_;
  KernelOptions options_;
  int position_;
  bool along_columns_;
  int kept_ = -1;
  std::vector<Stage> stages_;
  std::optional<TileProgram> element_stores_, lane_stores_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_pointwise(const schedule::Kernel& kernel, const KernelOptions& options) {
  return std::make_unique<Pointwise>(kernel, options);
}
std::unique_ptr<Kernel> prepare_reduction(const schedule::Kernel& kernel, const KernelOptions& options) {
  if (std::unique_ptr<Kernel> product = prepare_wide_product(kernel, options)) return product;
  return std::make_unique<Reduction>(kernel, options);
}

}  // namespace isobit::cpu
