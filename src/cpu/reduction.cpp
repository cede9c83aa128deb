// Reductions: how their lanes and positions are cut into tiles.
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "cpu/reduction_patterns.hpp"
#include "cpu/tile_program.hpp"
#include "cpu/tiling.hpp"

namespace isobit::cpu {
namespace {

using schedule::Instruction;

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
      const auto program_for = [&](int value) {
        schedule::Kernel copy = kernel;
        copy.program[i].operands[0] = value;
        return TileProgram(copy, {i}, axes, options);
      };
      const std::optional<CentredTerms> centred = along_columns_ ? centred_terms(kernel, i) : std::nullopt;
      stages_.push_back({i,
                         program_for(centred ? centred->x : instruction.operands[0]),
                         instruction.value.dtype == DType::boolean ? identity : instruction.value,
                         options.isa.map(instruction.fn, instruction.dtype, instruction.dtype),
                         options.isa.tree(instruction.fn, instruction.dtype, along_columns_),
                         centred,
                         {},
                         {}});
      if (centred && kernel.program[centred->centre].kind != Instruction::Kind::reduce)
        stages_.back().centres.emplace(program_for(centred->centre));
      stages_.back().counts_zeros =
          centred && stages_.size() > 1 && counts_zeros_of(kernel, stages_.end()[-2].instruction, i);
      if (const std::optional<WinningTerms> won = along_columns_ ? winning_terms(kernel, i) : std::nullopt)
        stages_.back().search.emplace(Search{won->best, program_for(won->x)});
    }
    kept_ = costly_terms(kernel, per_element);
    if (!per_element.empty()) element_stores_.emplace(kernel, per_element, axes, options, std::vector{kept_});
    if (!per_element.empty() && kernel.program[per_element[0]].dtype == DType::f32) {
      const Instruction& store = kernel.program[per_element[0]];
      Grid offsets(store.offset, axes);
      if (offsets.is_affine() && store.offset.stride_of(position_) == Expr(1))
        target_.emplace(store.slot, std::move(offsets));
    }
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
  /// An argmax mostly has one winner in a row. All other terms are equal, so one of them can stand for the rest.
  struct Search {
    int best;
    TileProgram values;
  };
  struct Stage {
    int instruction;
    TileProgram terms;
    Tensor identity;
    MapLoop combine;
    TreeLoop tree;
    /// If so, `terms` gives their x. An earlier stage's total needs no program as their centre.
    std::optional<CentredTerms> centred;
    std::optional<TileProgram> centres;
    std::optional<Search> search;
    /// Whether it also finds the total of the stage before it, which is then skipped.
    bool counts_zeros = false;
  };
  /// Those of the stage before, if it had them all at once. The least and the greatest of a row share theirs.
  struct Terms {
    int value = -1;
    Rows rows{};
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
    Terms latest;
    for (const Stage& stage : stages_) {
      if (&stage != &stages_.back() && (&stage)[1].counts_zeros) {
        std::memset(total, 0, pitch);
      } else {
        reduce(stage, task, given, latest, total);
      }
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

  void reduce(const Stage& stage, const Task& task, const Rows* given, Terms& latest, char* stack) const {
    const Instruction& instruction = kernel_.program[stage.instruction];
    const Terms before = std::exchange(latest, {});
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
    const float* centres = stage.centred && task.length > 0 ? centres_of(stage, *stage.centred, task, given) : nullptr;
    for (std::int64_t first = 0, number = 0; first < task.length; first += task.chunk, ++number) {
      if (number % kChunksPerPoll == kChunksPerPoll - 1) poll_interrupt();
      const std::int64_t count = std::min(task.chunk, task.length - first);
      const Tile tile = tile_at(task, first, count);
      const auto terms = [&] { return stage.terms.run(tile, task.invocation, task.worker, given); };
      float* kept = instruction.operands[0] == kept_ ? kept_terms(task, first) : nullptr;
      char* result = stack + depth++ * pitch;
      if (stage.centred) {
        const Rows x = terms();
        auto* zeros = stage.counts_zeros ? reinterpret_cast<std::int64_t*>(stack - pitch) : nullptr;
        options_.isa.sum_centred({stage.centred->term, x, centres, task.lanes, count, kept, kept_stride(task), zeros,
                                  target_of(task, tile, x), reinterpret_cast<float*>(result), scratch_of(task)});
      } else if (!stage.search || !fold_winners(stage, *stage.search, task, tile, given, result)) {
        const bool is_plain = !stage.search && count == task.length;
        const Rows rows = is_plain && before.value == instruction.operands[0] ? before.rows : terms();
        if (is_plain) latest = {instruction.operands[0], rows};
        fold(stage, task, rows, count, kept, result);
      }
      for (int carries = std::countr_one<std::uint64_t>(number); carries > 0; --carries) merge_top();
    }
    while (depth > 1) merge_top();
    push_identity();
    if (depth > 1) merge_top();
  }

  /// The tree over one chunk, for each lane.
  void fold(const Stage& stage, const Task& task, Rows terms, std::int64_t count, float* kept, char* result) const {
    const std::int64_t rows = along_columns_ ? task.lanes : count, columns = along_columns_ ? count : task.lanes;
    if (kept != nullptr)
      options_.isa.copy(kept, {kept_stride(task), 1}, static_cast<const float*>(terms.data), {terms.stride, 1}, rows,
                        columns);
    stage.tree(result, terms, rows, columns, scratch_of(task));
  }

  /// Computes only the terms of each row's winner and a neighbour. Returns false where that does not do, or not pay.
  bool fold_winners(const Stage& stage, const Search& search, const Task& task, const Tile& tile, const Rows* given,
                    char* result) const {
    constexpr std::int64_t kShortestSearch = 512;
    if (tile.columns < kShortestSearch) return false;
    const Rows x = search.values.run(tile, task.invocation, task.worker, given);
    auto* winners = reinterpret_cast<std::int64_t*>(result);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      winners[row] = options_.isa.find_winner(static_cast<const float*>(x.data) + row * x.stride,
                                              static_cast<const float*>(given[search.best].data)[row], tile.columns);
      if (winners[row] == kSeveralWinners) return false;
    }
    Rows* of_row = task.worker.pieces.get<Rows>(std::ssize(kernel_.program));
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      for (const Stage& earlier : std::span(stages_.data(), &stage)) {
        const int i = earlier.instruction;
        const std::int64_t size = value_type(kernel_.program[i].dtype) == DType::f32 ? sizeof(float) : kWidestValue;
        of_row[i] = {static_cast<const char*>(given[i].data) + row * size, 1};
      }
      Tile pair{tile.index, 1, 2};
      if (row > 0) pair.index[position_ - 1] += row;
      pair.index[position_] += std::max<std::int64_t>(winners[row] - 1, 0);
      stage.tree(winners + row, stage.terms.run(pair, task.invocation, task.worker, of_row), 1, 2, scratch_of(task));
    }
    return true;
  }

  /// Where the first store puts a tile, if its rows are adjacent float32; or else `otherwise`.
  [[nodiscard]] Rows target_of(const Task& task, const Tile& tile, Rows otherwise) const {
    if (!target_) return otherwise;
    const auto [first, steps] = target_->second.plane(tile, task.invocation.symbols);
    return {static_cast<const float*>(task.invocation.slots[target_->first]) + first, steps.row};
  }

  static const float* centres_of(const Stage& stage, const CentredTerms& centred, const Task& task, const Rows* given) {
    if (!stage.centres) return static_cast<const float*>(given[centred.centre].data);
    const Rows found = stage.centres->run({task.start.index, task.lanes, 1}, task.invocation, task.worker, given);
    auto* centres = task.worker.sums.get<float>(task.lanes);
    for (std::int64_t i = 0; i < task.lanes; ++i) centres[i] = static_cast<const float*>(found.data)[i * found.stride];
    return centres;
  }

  [[nodiscard]] float* scratch_of(const Task& task) const {
    return task.worker.operands.get<float>((options_.tile_size + kWidestVector) * kWidestValue / sizeof(float));
  }

  const schedule::Kernel& kernel_;
  KernelOptions options_;
  int position_;
  bool along_columns_;
  /// A slot, and the offsets in it.
  std::optional<std::pair<int, Grid>> target_;
  int kept_ = -1;
  std::vector<Stage> stages_;
  std::optional<TileProgram> element_stores_, lane_stores_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_reduction(const schedule::Kernel& kernel, const KernelOptions& options) {
  if (std::unique_ptr<Kernel> product = prepare_wide_product(kernel, options)) return product;
  return std::make_unique<Reduction>(kernel, options);
}

}  // namespace isobit::cpu
