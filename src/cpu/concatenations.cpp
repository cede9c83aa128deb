#include "cpu/concatenations.hpp"

#include <algorithm>

#include "cpu/isa.hpp"
#include "schedule/loops.hpp"

namespace isobit::cpu {
namespace {

using schedule::Instruction;
using schedule::Program;
using Kind = Instruction::Kind;

/// Nested concatenations along several axes would multiply.
constexpr std::size_t kMostParts = 64;

struct Cut {
  int index;
  std::int64_t position;
};

std::optional<Cut> find_cut(const schedule::Kernel& kernel) {
  const int last = static_cast<int>(kernel.extents.size()) - 1;
  for (const Instruction& choice : kernel.program) {
    if (choice.kind != Kind::choose || kernel.program[choice.operands[1]].kind == Kind::literal) continue;
    for (const Expr& guard : choice.guards) {
      for (int index = 0; index <= last; ++index) {
        const std::int64_t step = guard.stride_of(index).value_or(0).constant().value_or(0);
        const std::optional<std::int64_t> first = guard.with_index(index, 0).constant();
        const Bounds extent = kernel.extents[index].bounds();
        // The parts of a very short row share its cache lines.
        if (!first || std::abs(step) != 1 || (index == last && extent.high < kWidestVector)) continue;
        const std::int64_t position = step > 0 ? -*first : *first + 1;
        if (position > 0 && position < extent.low) return Cut{index, position};
      }
    }
  }
  return std::nullopt;
}

/// Drops the guards that always hold, the side of a choice that is never taken, and what no store needs then.
Program with_settled_guards(Program program) {
  std::vector<int> same_as(program.size());
  std::vector<int> stores;
  for (int i = 0; i < std::ssize(program); ++i) {
    Instruction& instruction = program[i];
    same_as[i] = i;
    for (int& operand : instruction.operands) operand = same_as[operand];
    std::erase_if(instruction.guards, [](const Expr& guard) { return guard.is_nonnegative(); });
    const bool fails =
        std::ranges::any_of(instruction.guards, [](const Expr& guard) { return guard.bounds().high < 0; });
    if (instruction.kind == Kind::choose && (fails || instruction.guards.empty()))
      same_as[i] = instruction.operands[fails ? 1 : 0];
    if (instruction.kind == Kind::store) stores.push_back(i);
  }
  const std::vector<bool> needed = schedule::needed_for(program, stores);
  Program kept;
  for (std::size_t i = 0; i < program.size(); ++i) {
    if (!needed[i]) continue;
    same_as[i] = static_cast<int>(kept.size());
    for (int& operand : kept.emplace_back(std::move(program[i])).operands) operand = same_as[operand];
  }
  return kept;
}

schedule::Kernel part_of(schedule::Kernel kernel, int index, std::int64_t start, const Expr& length) {
  kernel.extents[index] = length;
  for (Instruction& instruction : kernel.program) {
    const Expr value = Expr::index(index, length) + start;
    instruction.offset = instruction.offset.with_index(index, value);
    for (Expr& guard : instruction.guards) guard = guard.with_index(index, value);
  }
  kernel.program = with_settled_guards(std::move(kernel.program));
  return kernel;
}

}  // namespace

std::vector<schedule::Kernel> split_at_concatenations(const schedule::Kernel& kernel) {
  std::vector<schedule::Kernel> parts{kernel};
  for (std::size_t i = 0; i < parts.size() && parts.size() < kMostParts;) {
    const std::optional<Cut> cut = find_cut(parts[i]);
    if (!cut) {
      ++i;
      continue;
    }
    parts.push_back(part_of(parts[i], cut->index, cut->position, parts[i].extents[cut->index] - cut->position));
    parts[i] = part_of(std::move(parts[i]), cut->index, 0, cut->position);
  }
  if (parts.size() > 1) std::ranges::for_each(parts, schedule::simplify_loops);
  return parts;
}

}  // namespace isobit::cpu
