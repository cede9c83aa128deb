#include "cpu/epilogue.hpp"

#include <algorithm>
#include <cmath>

namespace isobit::cpu {
namespace {

using ir::Fn;
using schedule::Instruction;
using schedule::kColumnIndex;
using schedule::kRowIndex;
using Kind = Instruction::Kind;

constexpr TileAxes kAxes{kRowIndex, kColumnIndex};

bool is_plus_zero(const Instruction& instruction) {
  return instruction.kind == Kind::literal && *instruction.value.as<std::uint32_t>() == 0;
}

/// One instruction clamps to it, since it is neither NaN nor a zero with a sign to mind.
bool is_plain_bound(const Instruction& instruction) {
  return instruction.kind == Kind::literal && std::abs(*instruction.value.as<float>()) > 0;
}

}  // namespace

Epilogue::Epilogue(const schedule::Kernel& kernel, const KernelOptions& options) : isa_(options.isa) {
  if (!options.epilogues_in_registers || !find_chain(kernel))
    program_.emplace(kernel, stores_of(kernel), kAxes, options);
}

bool Epilogue::find_chain(const schedule::Kernel& kernel) {
  const schedule::Program& program = kernel.program;
  const std::vector<bool> needed = schedule::needed_for(program, stores_of(kernel));
  int sum = -1, kept = -1;
  for (int i = 0; i < std::ssize(program); ++i) {
    const Instruction& instruction = program[i];
    if (!needed[i]) continue;
    if (instruction.dtype != DType::f32) return false;
    if (instruction.kind == Kind::literal || instruction.kind == Kind::load) continue;
    if (instruction.kind == Kind::store) {
      std::optional<Operand> target = operand_of(instruction);
      if (!target || instruction.operands[0] != sum) return false;
      steps_.push_back({Finish::Kind::store, {std::move(*target)}});
    } else if (instruction.kind == Kind::accumulator ||
               (instruction.kind == Kind::map && add_map(program, instruction, sum, kept))) {
      sum = i;
      const auto reads_sum = [&](const Instruction& reader) {
        return reader.kind == Kind::map && std::ranges::count(reader.operands, i) != 0;
      };
      if (std::ranges::count_if(program, reads_sum) < 2) continue;
      kept = i;
      steps_.push_back({Finish::Kind::keep});
    } else {
      return false;
    }
  }
  return true;
}

bool Epilogue::add_map(const schedule::Program& program, const Instruction& map, int sum, int kept) {
  const auto uses = std::ranges::count(map.operands, sum);
  if (uses == 0 || map.fn == Fn::bitcast) return false;
  if (map.fn == Fn::cast) return true;
  if (map.fn == Fn::mul && uses == 1 && kept != sum && std::ranges::count(map.operands, kept) == 1) {
    steps_.push_back({Finish::Kind::multiply_kept});
    return true;
  }
  Step step{Finish::Kind::call, {}, isa_.map(map.fn, DType::f32, DType::f32)};
  for (const int position : map.operands) {
    const bool is_leaf = program[position].kind == Kind::literal || program[position].kind == Kind::load;
    std::optional<Operand> operand = position == sum ? Operand{}
                                     : is_leaf       ? operand_of(program[position])
                                                     : std::nullopt;
    if (!operand) return false;
    step.operands.push_back(std::move(*operand));
  }
  const std::size_t other = map.operands[0] == sum ? map.operands.size() - 1 : 0;
  if ((map.fn == Fn::add || map.fn == Fn::mul) && uses == 1) {
    step = {map.fn == Fn::add ? Finish::Kind::add : Finish::Kind::multiply, {step.operands[other]}};
  } else if (map.fn == Fn::max && is_plus_zero(program[map.operands[other]])) {
    step = {Finish::Kind::rectify};
  } else if (std::ranges::any_of(step.operands, &Operand::by_row)) {
    return false;
  } else if ((map.fn == Fn::max || map.fn == Fn::min) && is_plain_bound(program[map.operands[other]])) {
    step = {map.fn == Fn::max ? Finish::Kind::at_least : Finish::Kind::at_most, {step.operands[other]}};
  }
  steps_.push_back(std::move(step));
  return true;
}

std::optional<Epilogue::Operand> Epilogue::operand_of(const Instruction& instruction) const {
  if (instruction.kind == Kind::literal) {
    Operand operand{.literal = Tensor::allocate(DType::f32, {isa_.panel_width})};
    std::fill_n(operand.literal.as<float>(), isa_.panel_width, *instruction.value.as<float>());
    return operand;
  }
  const bool gathers = instruction.kind == Kind::load && !instruction.operands.empty();
  if (gathers || !instruction.guards.empty() || instruction.offset.stride_of(kColumnIndex) != Expr(1))
    return std::nullopt;
  return Operand{instruction.slot, Grid(instruction.offset, kAxes), instruction.offset.uses_index(kRowIndex)};
}

std::span<const Finish> Epilogue::steps_for(Tile block, const std::int64_t* order, const Invocation& invocation,
                                            Worker& worker) const {
  constexpr std::int64_t kWordsPerStep = sizeof(Finish) / sizeof(float*);
  const std::int64_t count = program_ ? 1 : std::ssize(steps_);
  auto** next = worker.epilogue.get<float*>(count * (kWordsPerStep + 3 + block.rows));
  auto* steps = reinterpret_cast<Finish*>(next);
  next += count * kWordsPerStep;
  if (program_) {
    auto* sums = worker.sums.get<float>(block.rows * isa_.panel_width);
    for (std::int64_t i = 0; i < block.rows; ++i) next[i] = sums + (order == nullptr ? i : order[i]) * isa_.panel_width;
    steps[0] = {Finish::Kind::store, {{next, 1, 0}}, nullptr};
    return {steps, 1};
  }

  const std::int64_t rows = block.rows;
  auto* starts = worker.offsets.get<std::int64_t>(rows);
  block.index[kColumnIndex] = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    steps[i].kind = steps_[i].kind;
    steps[i].loop = steps_[i].loop;
    for (RowTable& table : steps[i].operands) table.rows = nullptr;
    steps[i].operands[0].row_step = steps[i].operands[0].column_step = 0;
    RowTable* table = steps[i].operands;
    for (const Operand& operand : steps_[i].operands) {
      if (operand.offset) {
        block.rows = operand.by_row ? rows : 1;
        operand.offset->row_starts(block, invocation.symbols, starts);
        auto* memory = static_cast<float*>(invocation.slots[operand.slot]);
        *table = {next, operand.by_row ? 1 : 0, 1};
        if (operand.by_row && order != nullptr) {
          next = std::transform(order, order + rows, next, [&](std::int64_t row) { return memory + starts[row]; });
        } else {
          next = std::transform(starts, starts + block.rows, next, [&](std::int64_t start) { return memory + start; });
        }
      } else if (operand.literal.data != nullptr) {
        *table = {next, 0, 0};
        *next++ = operand.literal.as<float>();
      }
      ++table;
    }
  }
  return {steps, steps + count};
}

void Epilogue::complete(const Tile& block, const Invocation& invocation, Worker& worker) const {
  if (!program_) return;
  const Rows sums{worker.sums.get<float>(block.rows * isa_.panel_width), isa_.panel_width};
  program_->run_epilogue(block, sums, invocation, worker);
}

}  // namespace isobit::cpu
