#include "cpu/tile_program.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.hpp"

namespace isobit::cpu {
namespace {

using ir::Fn;
using schedule::Instruction;
using Coverage = Access::Coverage;

constexpr std::int64_t kWidestValue = 8;
/// Keeps registers from sharing cache sets.
constexpr std::int64_t kRegisterGap = 192;

std::int64_t value_size(DType dtype) { return compute_type(dtype) == DType::f32 ? 4 : 8; }

const char* element(const Rows& rows, std::int64_t row, std::int64_t column, std::int64_t size) {
  return static_cast<const char*>(rows.data) + (row * rows.stride + column) * size;
}

template <class Distance>
void shift(std::int64_t* places, std::int64_t count, const Distance& distance) {
  for (std::int64_t i = 0; i < count; ++i) places[i] += places[i] == Places::kNowhere ? 0 : distance(i);
}

/// As Isa::gather, for elements of any size. `extra`, if it has data, is added to each one's place.
template <std::int64_t kSize>
void gather_each(char* to, const void* from, Places places, Rows extra, const Tile& tile) {
  const std::int64_t columns = tile.columns;
  for (std::int64_t row = 0; row < tile.rows; ++row, to += columns * kSize) {
    const std::int64_t start = places.starts[row];
    const auto* added = static_cast<const std::int64_t*>(extra.data) + row * extra.stride;
    for (std::int64_t i = 0; start != Places::kNowhere && i < columns; ++i) {
      if (places.offsets[i] == Places::kNowhere) continue;
      const std::int64_t place = start + places.offsets[i] + (added == nullptr ? 0 : added[i]);
      std::memcpy(to + i * kSize, static_cast<const char*>(from) + place * kSize, kSize);
    }
  }
}

bool is_extreme(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::map && instruction.dtype == DType::f32 &&
         (instruction.fn == Fn::min || instruction.fn == Fn::max);
}

/// A literal is spread over a row once, and a position in every tile.
schedule::Program with_literal_positions(schedule::Program program) {
  for (Instruction& instruction : program) {
    const std::optional<std::int64_t> value = instruction.offset.constant();
    if (instruction.kind != Instruction::Kind::position || !value) continue;
    instruction.kind = Instruction::Kind::literal;
    instruction.value = Tensor::allocate(DType::i64, {});
    set_integer(instruction.value, 0, *value);
  }
  return program;
}

/// A store of a quantised type rounds, so a map that only stores read need not.
schedule::Program with_rounding_in_stores(schedule::Program program) {
  std::vector<bool> is_computed_with(program.size());
  for (const Instruction& instruction : program) {
    for (const int operand : instruction.operands)
      is_computed_with[operand] = is_computed_with[operand] || instruction.kind != Instruction::Kind::store;
  }
  for (std::size_t i = 0; i < program.size(); ++i) {
    Instruction& map = program[i];
    if (map.kind == Instruction::Kind::map && is_quantised(map.dtype) && !is_computed_with[i] &&
        map.fn != Fn::bitcast && compute_type(program[map.operands.back()].dtype) == DType::f32)
      map.dtype = DType::f32;
  }
  return program;
}

/// Makes each tree of minima, or of maxima, one instruction with many operands. Their order does not matter.
schedule::Program with_flat_extremes(schedule::Program program) {
  std::vector<int> uses(program.size());
  for (const Instruction& instruction : program) {
    for (const int operand : instruction.operands) ++uses[operand];
  }
  for (Instruction& instruction : program) {
    if (!is_extreme(instruction)) continue;
    for (const int operand : std::exchange(instruction.operands, {})) {
      const Instruction& inner = program[operand];
      if (uses[operand] == 1 && is_extreme(inner) && inner.fn == instruction.fn) {
        instruction.operands.insert(instruction.operands.end(), inner.operands.begin(), inner.operands.end());
      } else {
        instruction.operands.push_back(operand);
      }
    }
  }
  return program;
}

}  // namespace

/// What one step works with. The tile is cut down to the axes along which the step varies.
struct TileProgram::Frame {
  Tile tile;
  const Invocation& invocation;
  Worker& worker;
  const Rows* values;
  const std::vector<Step>& steps;
  char* target;
  const char* registers_begin;
  const char* registers_end;
};

TileProgram::TileProgram(const schedule::Kernel& kernel, const std::vector<int>& roots, TileAxes axes,
                         const KernelOptions& options)
    : options_(options), axes_(axes) {
  const schedule::Program program = with_flat_extremes(with_literal_positions(with_rounding_in_stores(kernel.program)));
  const std::vector<bool> needed = schedule::needed_for(program, roots);
  const std::vector<std::uint32_t> masks = schedule::index_masks(kernel);
  std::vector<int> step_of(program.size(), -1);
  for (int i = 0; i < std::ssize(program); ++i) {
    if (!needed[i]) continue;
    const Instruction& instruction = program[i];
    if (instruction.kind == Instruction::Kind::reduce && roots[0] == i) {
      result_ = with_columns(step_of[instruction.operands[0]]);
      break;
    }
    const auto varies = [&](int index) { return index >= 0 && (masks[i] >> static_cast<unsigned>(index) & 1U) != 0; };
    Step step{.kind = Step::Kind::given,
              .dtype = instruction.dtype,
              .by_row = varies(axes.row),
              .by_column = varies(axes.column),
              .source = i};
    if (instruction.kind != Instruction::Kind::reduce) {
      const bool spreads = step.by_column && instruction.kind != Instruction::Kind::load;
      for (const int operand : instruction.operands)
        step.operands.push_back(spreads ? with_columns(step_of[operand]) : step_of[operand]);
    }
    step_of[i] = add_instruction(instruction, std::move(step), program);
  }
  assign_registers();
}

int TileProgram::add(Step step) {
  steps_.push_back(std::move(step));
  spread_.push_back(-1);
  return static_cast<int>(steps_.size()) - 1;
}

int TileProgram::with_columns(int step) {
  const DType dtype = compute_type(steps_[step].dtype);
  if (steps_[step].by_column || steps_[step].kind == Step::Kind::literal) return step;
  if (spread_[step] < 0) {
    const int spread = add({.kind = Step::Kind::loop,
                            .dtype = dtype,
                            .by_row = steps_[step].by_row,
                            .by_column = true,
                            .operands = {step},
                            .loop = options_.isa.spread(dtype)});
    spread_[step] = spread;
  }
  return spread_[step];
}

int TileProgram::add_instruction(const Instruction& instruction, Step step, const schedule::Program& program) {
  using Kind = Instruction::Kind;
  const Isa& isa = options_.isa;
  const DType wide = compute_type(instruction.dtype);
  step.load = isa.load(instruction.dtype);
  step.store = isa.store(instruction.dtype);
  switch (instruction.kind) {
    case Kind::accumulator:
      step.source = 0;
      accumulator_size_ = value_size(instruction.dtype);
      [[fallthrough]];
    case Kind::reduce: return add(std::move(step));
    case Kind::literal:
      step.kind = Step::Kind::literal;
      step.row = Tensor::allocate(wide, {options_.tile_size});
      step.load(step.row.data, instruction.value.data, 0, options_.tile_size);
      return add(std::move(step));
    case Kind::map: break;
    default:
      step.kind = instruction.kind == Kind::position ? Step::Kind::position
                  : instruction.kind == Kind::load   ? Step::Kind::load
                  : instruction.kind == Kind::choose ? Step::Kind::choose
                                                     : Step::Kind::store;
      step.source = instruction.slot;
      step.access.emplace(instruction, axes_);
      for (const Expr& guard : instruction.guards) borders_.add(guard, axes_);
      return add(std::move(step));
  }

  if (is_extreme(instruction) && instruction.operands.size() > 2) {
    step.kind = Step::Kind::extreme;
    step.extreme = instruction.fn == Fn::min ? isa.minimum : isa.maximum;
    return add(std::move(step));
  }
  const DType operand = program[instruction.operands.back()].dtype;
  if (instruction.fn == Fn::bitcast) {
    step.kind = Step::Kind::reinterpret;
    step.store = isa.store(operand);
    return add(std::move(step));
  }
  if (instruction.fn == Fn::cast && instruction.dtype == compute_type(operand)) return step.operands[0];
  step.kind = Step::Kind::loop;
  step.loop = isa.map(instruction.fn, compute_type(operand), instruction.dtype);
  invariant(step.loop != nullptr, "the CPU has no loop for a function");
  if (instruction.fn == Fn::cast || ir::yields_bool(instruction.fn) || instruction.dtype == wide)
    return add(std::move(step));
  Step rounding = step;
  rounding.loop = isa.map(Fn::cast, wide, instruction.dtype);
  rounding.operands = {add(std::move(step))};
  return add(std::move(rounding));
}

void TileProgram::assign_registers() {
  std::vector<int> last_use(steps_.size(), -1);
  for (int i = 0; i < std::ssize(steps_); ++i) {
    for (const int operand : steps_[i].operands) last_use[operand] = i;
  }
  if (result_ >= 0) last_use[result_] = static_cast<int>(steps_.size());
  std::vector<int> free;
  for (int i = 0; i < std::ssize(steps_); ++i) {
    Step& step = steps_[i];
    if (step.kind != Step::Kind::literal && step.kind != Step::Kind::given && step.kind != Step::Kind::store) {
      if (free.empty()) free.push_back(registers_++);
      step.target = free.back();
      free.pop_back();
    }
    for (const int operand : step.operands) {
      if (last_use[operand] != i || steps_[operand].target < 0) continue;
      free.push_back(steps_[operand].target);
      last_use[operand] = -1;
    }
  }
}

Rows TileProgram::load(const Step& step, const Frame& frame) const {
  const Tile& tile = frame.tile;
  const auto stored = static_cast<std::int64_t>(size_of(step.dtype));
  const std::int64_t size = value_size(step.dtype);
  const auto* memory = static_cast<const char*>(frame.invocation.slots[step.source]);
  const Coverage coverage = step.access->coverage(tile, frame.invocation.symbols);
  const Grid& offset = step.access->offset();
  if (coverage == Coverage::none) return {std::memset(frame.target, 0, tile.columns * size), 0};
  const Step* index = step.operands.empty() ? nullptr : &frame.steps[step.operands[0]];
  const Rows* extra = index == nullptr ? nullptr : &frame.values[step.operands[0]];
  if (coverage == Coverage::all && offset.is_affine() && (index == nullptr || (!index->by_row && !index->by_column))) {
    const auto [first, steps] = offset.plane(tile, frame.invocation.symbols);
    memory += (first + (extra == nullptr ? 0 : *static_cast<const std::int64_t*>(extra->data))) * stored;
    if (step.dtype == compute_type(step.dtype) && (steps.column == 1 || tile.columns == 1)) return {memory, steps.row};
    if (step.dtype == DType::f32) {
      options_.isa.copy(reinterpret_cast<float*>(frame.target), {tile.columns, 1},
                        reinterpret_cast<const float*>(memory), steps, tile.rows, tile.columns);
    } else {
      for (std::int64_t row = 0; row < tile.rows; ++row)
        step.load(frame.target + row * tile.columns * size, memory + row * steps.row * stored, steps.column,
                  tile.columns);
    }
    return {frame.target, tile.columns};
  }
  if (coverage != Coverage::all) std::memset(frame.target, 0, tile.rows * tile.columns * size);
  if (gather(step, frame)) return {frame.target, tile.columns};
  step.access->for_each_run(tile, frame.invocation.symbols, frame.worker.offsets, extra,
                            index != nullptr && index->by_column, [&](const Run& run) {
                              step.load(frame.target + (run.row * tile.columns + run.begin) * size,
                                        memory + run.offset * stored, run.step, run.end - run.begin);
                            });
  return {frame.target, tile.columns};
}

/// Loads elements whose runs would be short. Returns whether it did.
bool TileProgram::gather(const Step& step, const Frame& frame) const {
  const Tile& tile = frame.tile;
  const Step* index = step.operands.empty() ? nullptr : &frame.steps[step.operands[0]];
  const bool by_row = index != nullptr && index->by_row, by_column = index != nullptr && index->by_column;
  if (!step.access->has_places() || step.dtype != compute_type(step.dtype) ||
      (step.access->is_affine_along_rows() && !by_column))
    return false;
  const Places places = step.access->places(tile, frame.invocation.symbols, frame.worker.offsets);
  const Rows extra = index == nullptr ? Rows{} : frame.values[step.operands[0]];
  const auto* added = static_cast<const std::int64_t*>(extra.data);
  if (by_column && !by_row) {
    shift(places.offsets, tile.columns, [&](std::int64_t column) { return added[column]; });
  } else if (index != nullptr && !by_column) {
    shift(places.starts, tile.rows, [&](std::int64_t row) { return added[row * extra.stride]; });
  }
  const void* memory = frame.invocation.slots[step.source];
  const Rows each = by_row && by_column ? extra : Rows{};
  if (step.dtype != DType::f32) {
    gather_each<8>(frame.target, memory, places, each, tile);
  } else if (each.data != nullptr || tile.rows == 1) {
    gather_each<4>(frame.target, memory, places, each, tile);
  } else {
    options_.isa.gather(reinterpret_cast<float*>(frame.target), static_cast<const float*>(memory), places, tile.rows,
                        tile.columns);
  }
  return true;
}

void TileProgram::store(const Step& step, const Frame& frame) const {
  const auto stored = static_cast<std::int64_t>(size_of(step.dtype));
  const Rows& values = frame.values[step.operands[0]];
  auto* memory = static_cast<char*>(frame.invocation.slots[step.source]);
  const auto write = [&](const Run& run) {
    step.store(memory + run.offset * stored, run.step, element(values, run.row, run.begin, value_size(step.dtype)),
               run.end - run.begin);
  };
  const Tile& tile = frame.tile;
  const Coverage coverage = step.access->coverage(tile, frame.invocation.symbols);
  if (coverage == Coverage::none) return;
  if (coverage == Coverage::some || !step.access->offset().is_affine())
    return step.access->for_each_run(tile, frame.invocation.symbols, frame.worker.offsets, nullptr, false, write);
  const auto [first, steps] = step.access->offset().plane(tile, frame.invocation.symbols);
  if (values.data == memory + first * stored) return;
  if (step.dtype == DType::f32) {
    return options_.isa.copy(reinterpret_cast<float*>(memory) + first, steps, static_cast<const float*>(values.data),
                             {values.stride, 1}, tile.rows, tile.columns);
  }
  if (steps.row == tile.columns * steps.column && values.stride == tile.columns)
    return write({0, 0, tile.rows * tile.columns, first, steps.column});
  for (std::int64_t row = 0; row < tile.rows; ++row)
    write({row, 0, tile.columns, first + row * steps.row, steps.column});
}

/// Where `step` would store the values of step `value`, if they can be computed straight into that place.
void* TileProgram::dense_target(const Step& step, int value, const Frame& frame) {
  if (step.kind != Step::Kind::store || step.operands[0] != value || step.dtype != DType::f32) return nullptr;
  const Step& source = frame.steps[value];
  if (source.by_row != step.by_row || source.by_column != step.by_column || !step.access->offset().is_affine() ||
      step.access->coverage(frame.tile, frame.invocation.symbols) != Coverage::all)
    return nullptr;
  const auto [first, steps] = step.access->offset().plane(frame.tile, frame.invocation.symbols);
  const bool is_dense = steps.column == 1 && (frame.tile.rows == 1 || steps.row == frame.tile.columns);
  return is_dense ? static_cast<float*>(frame.invocation.slots[step.source]) + first : nullptr;
}

Rows TileProgram::choose(const Step& step, const Frame& frame) const {
  const Tile& tile = frame.tile;
  const std::int64_t size = value_size(step.dtype);
  const Rows& inside = frame.values[step.operands[0]];
  const Coverage coverage = step.access->coverage(tile, frame.invocation.symbols);
  const Rows& usual = coverage == Coverage::all ? inside : frame.values[step.operands[1]];
  // An operand's register may be reused before this value is.
  const bool in_memory = usual.data < frame.registers_begin || usual.data >= frame.registers_end;
  if (in_memory && coverage != Coverage::some) return usual;
  const auto copy = [&](const Rows& source, std::int64_t row, std::int64_t begin, std::int64_t end) {
    std::memcpy(frame.target + (row * tile.columns + begin) * size, element(source, row, begin, size),
                (end - begin) * size);
  };
  for (std::int64_t row = 0; row < tile.rows; ++row) copy(usual, row, 0, tile.columns);
  if (coverage != Coverage::some) return {frame.target, tile.columns};
  if (size == sizeof(float) && step.access->has_places() && !step.access->is_affine_along_rows()) {
    const Places places = step.access->places(tile, frame.invocation.symbols, frame.worker.offsets);
    shift(places.starts, tile.rows, [&](std::int64_t row) { return row * inside.stride; });
    shift(places.offsets, tile.columns, [](std::int64_t column) { return column; });
    options_.isa.gather(reinterpret_cast<float*>(frame.target), static_cast<const float*>(inside.data), places,
                        tile.rows, tile.columns);
    return {frame.target, tile.columns};
  }
  step.access->for_each_run(tile, frame.invocation.symbols, frame.worker.offsets, nullptr, false,
                            [&](const Run& run) { copy(inside, run.row, run.begin, run.end); });
  return {frame.target, tile.columns};
}

Rows TileProgram::position(const Step& step, const Frame& frame) {
  auto* values = reinterpret_cast<std::int64_t*>(frame.target);
  step.access->for_each_run(frame.tile, frame.invocation.symbols, frame.worker.offsets, nullptr, false,
                            [&](const Run& run) {
                              for (std::int64_t i = run.begin; i < run.end; ++i)
                                values[run.row * frame.tile.columns + i] = run.offset + (i - run.begin) * run.step;
                            });
  return {values, frame.tile.columns};
}

Rows TileProgram::run(const Tile& tile, const Invocation& invocation, Worker& worker, const Rows* given) const {
  const std::int64_t pitch = options_.tile_size * kWidestValue + kRegisterGap;
  char* registers = worker.registers.get<char>((registers_ + 1) * pitch);
  char* spare = registers + registers_ * pitch;
  Rows* values = worker.values.get<Rows>(std::ssize(steps_));
  Frame frame{tile, invocation, worker, values, steps_, nullptr, registers, spare};
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    const std::int64_t rows = frame.tile.rows = step.by_row ? tile.rows : 1;
    const std::int64_t columns = frame.tile.columns = step.by_column ? tile.columns : 1;
    frame.target = registers + std::max(step.target, 0) * pitch;
    values[i] = {frame.target, columns};
    switch (step.kind) {
      case Step::Kind::literal: values[i].data = step.row.data; break;
      case Step::Kind::given: values[i] = given[step.source]; break;
      case Step::Kind::position: values[i] = position(step, frame); break;
      case Step::Kind::load: values[i] = load(step, frame); break;
      case Step::Kind::choose: values[i] = choose(step, frame); break;
      case Step::Kind::store: store(step, frame); break;
      case Step::Kind::loop: {
        std::array<Rows, 3> operands{};
        for (std::size_t j = 0; j < step.operands.size(); ++j) operands[j] = values[step.operands[j]];
        void* stored = i + 1 < steps_.size() ? dense_target(steps_[i + 1], static_cast<int>(i), frame) : nullptr;
        step.loop(stored != nullptr ? stored : frame.target, operands.data(), rows, columns);
        if (stored != nullptr) values[i].data = stored;
        break;
      }
      case Step::Kind::extreme: {
        Rows* operands = worker.offsets.get<Rows>(std::ssize(step.operands));
        std::ranges::transform(step.operands, operands, [&](int operand) { return values[operand]; });
        step.extreme(reinterpret_cast<float*>(frame.target), operands, std::ssize(step.operands), rows, columns);
        break;
      }
      case Step::Kind::reinterpret:
        for (std::int64_t row = 0; row < rows; ++row) {
          step.store(spare, 1, element(values[step.operands[0]], row, 0, value_size(steps_[step.operands[0]].dtype)),
                     columns);
          step.load(frame.target + row * columns * value_size(step.dtype), spare, 1, columns);
        }
        break;
    }
    if (!step.by_row) values[i].stride = 0;
  }
  return result_ < 0 ? Rows{} : values[result_];
}

void TileProgram::run_in_pieces(const Tile& tile, const Invocation& invocation, Worker& worker) const {
  Tile piece = tile;
  for (std::int64_t row = 0; row < tile.rows; row += piece.rows) {
    if (row > 0) piece.index[axes_.row] = tile.index[axes_.row] + row;
    piece.rows = tile.rows - row;
    piece.rows = borders_.rows_of_piece(piece, invocation.symbols);
    for (std::int64_t column = 0; column < tile.columns; column += piece.columns) {
      piece.index[axes_.column] = tile.index[axes_.column] + column;
      piece.columns = tile.columns - column;
      piece.columns = borders_.columns_of_piece(piece, invocation.symbols);
      run(piece, invocation, worker, nullptr);
    }
  }
}

void TileProgram::run_epilogue(Tile block, Rows sums, const Invocation& invocation, Worker& worker) const {
  const std::int64_t columns = std::min(block.columns, options_.tile_size);
  const std::int64_t rows = options_.tile_size / columns;
  for (std::int64_t row = 0; row < block.rows; row += rows) {
    for (std::int64_t column = 0; column < block.columns; column += columns) {
      Tile tile{block.index, std::min(rows, block.rows - row), std::min(columns, block.columns - column)};
      tile.index[axes_.row] += row;
      tile.index[axes_.column] += column;
      const Rows part{element(sums, row, column, accumulator_size_), sums.stride};
      run(tile, invocation, worker, &part);
    }
  }
}

}  // namespace isobit::cpu
