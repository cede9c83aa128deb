#include "cpu/tile_program.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace isobit::cpu {
namespace {

using Coverage = Access::Coverage;
using Kind = TileStep::Kind;

constexpr std::int64_t kWidestValue = 8;
/// Keeps registers from sharing cache sets.
constexpr std::int64_t kRegisterGap = 192;

std::int64_t stored_size(DType dtype) { return static_cast<std::int64_t>(size_of(dtype)); }
std::int64_t value_size(DType dtype) { return value_type(dtype) == DType::f32 ? 4 : 8; }

const char* element(const Rows& rows, std::int64_t row, std::int64_t column, std::int64_t size) {
  return static_cast<const char*>(rows.data) + (row * rows.stride + column) * size;
}
const std::int64_t* integers(const Rows& rows, std::int64_t row = 0) {
  return static_cast<const std::int64_t*>(rows.data) + row * rows.stride;
}

void shift(std::int64_t* places, std::int64_t count, const std::int64_t* distances, std::int64_t step) {
  for (std::int64_t i = 0; i < count; ++i) places[i] += places[i] == Places::kNowhere ? 0 : distances[i * step];
}

/// One row. `more`, if not null, is added to the offsets.
template <class Stored>
void gather_row(void* result, const void* memory, std::int64_t start, const std::int64_t* offsets,
                const std::int64_t* more, bool has_gaps, std::int64_t count) {
  auto* __restrict to = static_cast<Stored*>(result);
  const auto* from = static_cast<const Stored*>(memory);
  if (start == Places::kNowhere) {
    std::fill_n(to, count, 0);
  } else if (!has_gaps && more == nullptr) {
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < count; ++i) to[i] = from[start + offsets[i]];
  } else {
    for (std::int64_t i = 0; i < count; ++i)
      to[i] = offsets[i] == Places::kNowhere ? 0 : from[start + offsets[i] + (more == nullptr ? 0 : more[i])];
  }
}

}  // namespace

/// One run's state.
class TileProgram::Frame {
 public:
  Frame(const TileProgram& program, const Tile& tile, const Invocation& invocation, Worker& worker, const Rows* given)
      : steps_(program.steps_.list),
        isa_(program.options_.isa),
        invocation_(invocation),
        symbols_(invocation.symbols),
        worker_(worker),
        given_(given),
        pitch_(program.options_.tile_size * kWidestValue + kRegisterGap),
        registers_(worker.registers.get<char>((program.registers_ + 1) * pitch_ +
                                              std::int64_t{program.steps_.slots} * kSlotSize * 4)),
        spare_(registers_ + program.registers_ * pitch_),
        values_(worker.values.get<Rows>(std::ssize(steps_))),
        tile_(tile),
        columns_(tile.columns) {}

  [[nodiscard]] Rows value(int step) const { return values_[step]; }

  /// The strip starts `row` rows into the tile.
  void run(const std::vector<int>& steps, std::int64_t row, std::int64_t rows) {
    tile_.rows = rows;
    for (const int i : steps) {
      const TileStep& step = steps_[i];
      tile_.columns = step.by_column ? columns_ : 1;
      target_ = registers_ + std::max(step.target, 0) * pitch_;
      values_[i] = step.kind == Kind::given
                       ? Rows{element(given_[step.source], row, 0, value_size(step.dtype)), given_[step.source].stride}
                       : compute(i);
      if (!step.by_row) values_[i].stride = 0;
    }
  }

  void advance(int index, std::int64_t rows) { tile_.index[index] += rows; }

 private:
  [[nodiscard]] Rows operand(const TileStep& step, std::size_t position) const {
    return values_[step.operands[position]];
  }
  [[nodiscard]] char* memory(const TileStep& step) const { return static_cast<char*>(invocation_.slots[step.source]); }
  template <class T>
  [[nodiscard]] T* target() const {
    return reinterpret_cast<T*>(target_);
  }

  Rows compute(int i) {
    const TileStep& step = steps_[i];
    switch (step.kind) {
      case Kind::literal: return {step.value.data, 0};
      case Kind::view: {
        const auto [first, steps] = step.access->offset().plane(tile_, symbols_);
        return {memory(step) + first * stored_size(step.dtype), steps.row};
      }
      case Kind::load: return load(step);
      case Kind::choose: return choose(step);
      case Kind::position: position(step); break;
      case Kind::holds: holds(step); break;
      case Kind::row_places:
        step.access->row_places(tile_, symbols_, worker_.offsets, target<std::int64_t>());
        if (!step.operands.empty())
          shift(target<std::int64_t>(), tile_.rows, integers(operand(step, 0)), operand(step, 0).stride);
        break;
      case Kind::column_places:
        step.access->column_places(tile_, symbols_, worker_.offsets, target<std::int64_t>());
        if (!step.operands.empty()) shift(target<std::int64_t>(), tile_.columns, integers(operand(step, 0)), 1);
        break;
      case Kind::plan_gather: isa_.plan_gather(target<GatherPlan>(), integers(operand(step, 0)), tile_.columns); break;
      case Kind::gather:
        aim_at_store(i);
        isa_.gather(target<float>(), reinterpret_cast<const float*>(memory(step)),
                    {integers(operand(step, 0)), integers(operand(step, 1))},
                    static_cast<const GatherPlan*>(operand(step, 2).data), tile_.rows, tile_.columns);
        break;
      case Kind::gather_each:
        aim_at_store(i);
        gather_each(step);
        break;
      case Kind::slide:
        aim_at_store(i);
        slide(step);
        break;
      case Kind::wrap:
        isa_.wrap(target<std::int64_t>(),
                  {step.size.evaluate(symbols_, tile_.index), step.stride.evaluate(symbols_, tile_.index),
                   operand(step, 0), step.operands.size() > 1 ? operand(step, 1) : Rows{}},
                  tile_.rows, tile_.columns);
        break;
      case Kind::loop:
        aim_at_store(i);
        loop(step);
        break;
      case Kind::reinterpret: reinterpret(step); break;
      case Kind::store: store(step); break;
      case Kind::vectors: run_vectors(step); break;
      default: break;  // a member, whose program follows
    }
    return {target_, tile_.columns};
  }

  /// If the next step only stores the value, it is computed straight into that place.
  void aim_at_store(int value) {
    if (value + 1 == std::ssize(steps_)) return;
    const TileStep &source = steps_[value], &step = steps_[value + 1];
    if (step.kind != Kind::store || step.operands[0] != value || step.dtype != value_type(step.dtype) ||
        source.by_row != step.by_row || source.by_column != step.by_column || !step.access->offset().is_affine() ||
        step.access->coverage(tile_, symbols_) != Coverage::all)
      return;
    const auto [first, steps] = step.access->offset().plane(tile_, symbols_);
    if (steps.column == 1 && (tile_.rows == 1 || steps.row == tile_.columns))
      target_ = memory(step) + first * stored_size(step.dtype);
  }

  void loop(const TileStep& step) const {
    std::array<Rows, 3> operands{};
    for (std::size_t i = 0; i < step.operands.size(); ++i) {
      operands[i] = operand(step, i);
      // A literal fills a tile, and short rows are faster as one.
      if (tile_.columns < kWidestVector && steps_[step.operands[i]].kind == Kind::literal)
        operands[i].stride = tile_.columns;
    }
    step.loop(target_, operands.data(), tile_.rows, tile_.columns);
  }

  void slide(const TileStep& step) const {
    Windows windows{};
    windows.fn = step.fn;
    windows.taps = std::ssize(step.taps);
    windows.lines = std::ssize(step.operands);
    windows.data = reinterpret_cast<const float*>(memory(step));
    windows.absent = float_of(step);
    for (std::size_t line = 0; line < step.operands.size(); ++line)
      windows.starts[line] = integers(operand(step, line));
    for (std::size_t tap = 0; tap < std::min(step.taps.size(), std::size(windows.begin)); ++tap) {
      const Run columns = step.taps[tap].columns(tile_, symbols_);
      windows.step = columns.step;
      windows.begin[tap] = columns.begin;
      windows.end[tap] = columns.end;
    }
    isa_.slide(target<float>(), windows, tile_.rows, tile_.columns);
  }

  void run_vectors(const TileStep& program) const {
    auto* ports = worker_.ports.get<TileMemory>(std::ssize(program.ports));
    TileMemory* next = ports;
    for (const auto [id, is_access] : program.ports) {
      const TileStep& step = steps_[id];
      TileMemory& port = *next++;
      if (!is_access) {
        port.data = const_cast<void*>(
            values_[id].data);  // NOLINT(cppcoreguidelines-pro-type-const-cast): only registers are written
        port.stride = values_[id].stride;
        port.step = tile_.rows * port.stride;
      } else if (step.kind == Kind::vector_store) {
        const auto [first, steps] = step.access->offset().plane(tile_, symbols_);
        port.data = memory(step) + first * stored_size(step.dtype);
        port.stride = steps.row;
      } else {
        const Run columns = step.access->columns(tile_, symbols_);
        port = {memory(step), 0, integers(operand(step, 0)), columns.step, columns.begin, columns.end};
      }
    }
    isa_.run_vectors({program.code.data(), program.code.data() + program.code.size(), ports,
                      reinterpret_cast<float*>(spare_ + pitch_), tile_.rows, tile_.columns});
  }

  [[nodiscard]] Rows load(const TileStep& step) const {
    const std::int64_t stored = stored_size(step.dtype), size = value_size(step.dtype);
    const char* from = memory(step);
    const Coverage coverage = step.access->coverage(tile_, symbols_);
    const Grid& offset = step.access->offset();
    if (coverage == Coverage::none) return {std::memset(target_, 0, tile_.columns * size), 0};
    const TileStep* index = step.operands.empty() ? nullptr : &steps_[step.operands[0]];
    const Rows* extra = index == nullptr ? nullptr : &values_[step.operands[0]];
    if (coverage == Coverage::all && offset.is_affine() &&
        (index == nullptr || (!index->by_row && !index->by_column))) {
      const auto [first, steps] = offset.plane(tile_, symbols_);
      from += (first + (extra == nullptr ? 0 : *integers(*extra))) * stored;
      if (step.dtype == compute_type(step.dtype) && (steps.column == 1 || tile_.columns == 1)) return {from, steps.row};
      if (step.dtype == DType::f32) {
        isa_.copy(target<float>(), {tile_.columns, 1}, reinterpret_cast<const float*>(from), steps, tile_.rows,
                  tile_.columns);
      } else if (tile_.columns == 1) {
        step.load(target_, from, steps.row, tile_.rows);
      } else {
        for (std::int64_t row = 0; row < tile_.rows; ++row)
          step.load(target_ + row * tile_.columns * size, from + row * steps.row * stored, steps.column, tile_.columns);
      }
      return {target_, tile_.columns};
    }
    if (coverage != Coverage::all) std::memset(target_, 0, tile_.rows * tile_.columns * size);
    step.access->for_each_run(tile_, symbols_, worker_.offsets, extra, index != nullptr && index->by_column,
                              [&](const Run& run) {
                                step.load(target_ + (run.row * tile_.columns + run.begin) * size,
                                          from + run.offset * stored, run.step, run.end - run.begin);
                              });
    return {target_, tile_.columns};
  }

  void gather_each(const TileStep& step) const {
    const std::int64_t stored = stored_size(step.dtype);
    const auto gather = stored == 1   ? gather_row<std::uint8_t>
                        : stored == 2 ? gather_row<std::uint16_t>
                        : stored == 4 ? gather_row<std::uint32_t>
                                      : gather_row<std::uint64_t>;
    char* const to = step.dtype == value_type(step.dtype) ? target_ : spare_;
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      gather(to + row * tile_.columns * stored, memory(step), *integers(operand(step, 0), row),
             integers(operand(step, 1), row), step.operands.size() > 2 ? integers(operand(step, 2), row) : nullptr,
             step.access->has_guards(), tile_.columns);
    }
    if (to == spare_) step.load(target_, spare_, 1, tile_.rows * tile_.columns);
  }

  void store(const TileStep& step) const {
    const std::int64_t stored = stored_size(step.dtype);
    const Rows values = operand(step, 0);
    char* to = memory(step);
    const auto write = [&](const Run& run) {
      step.store(to + run.offset * stored, run.step, element(values, run.row, run.begin, value_size(step.dtype)),
                 run.end - run.begin);
    };
    const Coverage coverage = step.access->coverage(tile_, symbols_);
    if (coverage == Coverage::none) return;
    if (coverage == Coverage::some || !step.access->offset().is_affine())
      return step.access->for_each_run(tile_, symbols_, worker_.offsets, nullptr, false, write);
    const auto [first, steps] = step.access->offset().plane(tile_, symbols_);
    if (values.data == to + first * stored) return;
    if (tile_.columns == 1 && values.stride == 1) return write({0, 0, tile_.rows, first, steps.row});
    if (step.dtype == DType::f32)
      return isa_.copy(reinterpret_cast<float*>(to) + first, steps, static_cast<const float*>(values.data),
                       {values.stride, 1}, tile_.rows, tile_.columns);
    if (steps.row == tile_.columns * steps.column && values.stride == tile_.columns)
      return write({0, 0, tile_.rows * tile_.columns, first, steps.column});
    for (std::int64_t row = 0; row < tile_.rows; ++row)
      write({row, 0, tile_.columns, first + row * steps.row, steps.column});
  }

  [[nodiscard]] Rows choose(const TileStep& step) const {
    const std::int64_t size = value_size(step.dtype);
    const Rows inside = operand(step, 0);
    const Coverage coverage = step.access->coverage(tile_, symbols_);
    const Rows usual = coverage == Coverage::all ? inside : operand(step, 1);
    // An operand's register may be reused before this value is.
    const bool in_memory = usual.data < registers_ || usual.data >= spare_;
    if (in_memory && coverage != Coverage::some) return usual;
    const auto copy = [&](const Rows& source, std::int64_t row, std::int64_t begin, std::int64_t end) {
      std::memcpy(target_ + (row * tile_.columns + begin) * size, element(source, row, begin, size),
                  (end - begin) * size);
    };
    for (std::int64_t row = 0; row < tile_.rows; ++row) copy(usual, row, 0, tile_.columns);
    if (coverage == Coverage::some)
      step.access->for_each_run(tile_, symbols_, worker_.offsets, nullptr, false,
                                [&](const Run& run) { copy(inside, run.row, run.begin, run.end); });
    return {target_, tile_.columns};
  }

  void position(const TileStep& step) const {
    step.access->for_each_run(tile_, symbols_, worker_.offsets, nullptr, false, [&](const Run run) {
      std::int64_t* values = target<std::int64_t>() + run.row * tile_.columns;
      for (std::int64_t i = run.begin, value = run.offset; i < run.end; ++i, value += run.step) values[i] = value;
    });
  }

  void holds(const TileStep& step) const {
    std::fill_n(target<float>(), tile_.rows * tile_.columns, 0.0F);
    step.access->for_each_run(tile_, symbols_, worker_.offsets, nullptr, false, [&](const Run& run) {
      std::fill_n(target<float>() + run.row * tile_.columns + run.begin, run.end - run.begin, 1.0F);
    });
  }

  void reinterpret(const TileStep& step) const {
    for (std::int64_t row = 0; row < tile_.rows; ++row) {
      step.store(spare_, 1, element(operand(step, 0), row, 0, value_size(steps_[step.operands[0]].dtype)),
                 tile_.columns);
      step.load(target_ + row * tile_.columns * value_size(step.dtype), spare_, 1, tile_.columns);
    }
  }

  const std::vector<TileStep>& steps_;
  const Isa& isa_;
  const Invocation& invocation_;
  std::span<const std::int64_t> symbols_;
  Worker& worker_;
  const Rows* given_;
  std::int64_t pitch_;
  /// After the registers come a spare one and the slots of vector programs.
  char *registers_, *spare_, *target_ = nullptr;
  Rows* values_;
  /// Cut down to the strip, and to the axes along which the present step varies.
  Tile tile_;
  std::int64_t columns_;
};

TileProgram::TileProgram(const schedule::Kernel& kernel, const std::vector<int>& roots, TileAxes axes,
                         const KernelOptions& options, const std::vector<int>& known)
    : options_(options),
      axes_(axes),
      steps_(steps_for(kernel, roots, known, axes, options.isa)),
      widest_(8 * options.tile_size) {
  group_into_vector_programs(steps_);
  // Steps on values of 8 bytes would not keep their operands in the first-level cache.
  const auto wide_steps = std::ranges::count_if(steps_.list, [&](const TileStep& step) {
    return (step.kind == Kind::loop || step.kind == Kind::wrap) && step.by_column && (step.by_row || axes.row < 0) &&
           value_size(step.dtype) == kWidestValue;
  });
  if (kernel.is<schedule::Pointwise>() && wide_steps > 0)
    options_.tile_size = std::min<std::int64_t>(options_.tile_size, wide_steps > 2 ? 512 : 1024);
  assign_registers();
}

void TileProgram::assign_registers() {
  std::vector<TileStep>& steps = steps_.list;
  const auto count = static_cast<int>(steps.size());
  // By step: the last that reads it from memory. A member reads when its program runs.
  std::vector<int> last_use(steps.size(), -1);
  for (int i = 0; i < count; ++i) {
    const auto use = [&](int operand) { last_use[operand] = steps[i].by_row && !steps[operand].by_row ? count : i; };
    if (!steps[i].is_member()) std::ranges::for_each(steps[i].operands, use);
    for (const auto [step, is_access] : steps[i].ports) {
      if (!is_access) use(step);
      if (is_access && steps[step].kind == Kind::vector_load) use(steps[step].operands[0]);
    }
  }
  if (steps_.result >= 0) last_use[steps_.result] = count;
  std::vector<int> free;
  std::vector<std::vector<int>> freed_after(steps.size() + 1);
  for (int i = 0; i < count; ++i) {
    TileStep& step = steps[i];
    if (last_use[i] < 0 && step.kind != Kind::store && step.kind != Kind::vectors) continue;
    (step.by_row ? for_each_strip_ : once_).push_back(i);
    if (step.kind == Kind::literal) {
      const Tensor filled = Tensor::allocate(value_type(step.dtype), {options_.tile_size});
      step.load(filled.data, step.value.data, 0, options_.tile_size);
      step.value = filled;
      widest_ = options_.tile_size;
    } else if (last_use[i] >= 0 && step.kind != Kind::given && step.kind != Kind::view) {
      if (free.empty()) free.push_back(registers_++);
      step.target = free.back();
      free.pop_back();
      freed_after[last_use[i]].push_back(step.target);
      if (step.by_column) widest_ = options_.tile_size;
      fills_registers_ = fills_registers_ || (step.by_row && step.by_column);
    }
    free.insert(free.end(), freed_after[i].begin(), freed_after[i].end());
  }
}

Rows TileProgram::run(const Tile& tile, const Invocation& invocation, Worker& worker, const Rows* given) const {
  Frame frame(*this, tile, invocation, worker, given);
  frame.run(once_, 0, 1);
  if (!for_each_strip_.empty()) {
    const std::int64_t most = fills_registers_ ? options_.tile_size / tile.columns : options_.tile_size;
    // Whole vectors of rows, for transpositions.
    const std::int64_t strip = tile.rows <= most || most < kWidestVector ? most : most / kWidestVector * kWidestVector;
    for (std::int64_t row = 0; row < tile.rows; row += strip, frame.advance(axes_.row, strip))
      frame.run(for_each_strip_, row, std::min(strip, tile.rows - row));
  }
  return steps_.result < 0 ? Rows{} : frame.value(steps_.result);
}

void TileProgram::run_in_pieces(const Tile& tile, const Invocation& invocation, Worker& worker) const {
  if (steps_.borders.empty()) {
    run(tile, invocation, worker, nullptr);
    return;
  }
  Tile piece = tile;
  for (std::int64_t row = 0; row < tile.rows; row += piece.rows) {
    if (row > 0) piece.index[axes_.row] = tile.index[axes_.row] + row;
    piece.rows = tile.rows - row;
    piece.rows = steps_.borders.rows_of_piece(piece, invocation.symbols);
    for (std::int64_t column = 0; column < tile.columns; column += piece.columns) {
      piece.index[axes_.column] = tile.index[axes_.column] + column;
      piece.columns = tile.columns - column;
      piece.columns = steps_.borders.columns_of_piece(piece, invocation.symbols);
      run(piece, invocation, worker, nullptr);
    }
  }
}

void TileProgram::run_epilogue(Tile block, Rows sums, const Invocation& invocation, Worker& worker) const {
  for (std::int64_t column = 0; column < block.columns; column += widest_) {
    Tile tile{block.index, block.rows, std::min(widest_, block.columns - column)};
    tile.index[axes_.column] += column;
    const Rows part{element(sums, 0, column, steps_.accumulator_size), sums.stride};
    run(tile, invocation, worker, &part);
  }
}

}  // namespace isobit::cpu
