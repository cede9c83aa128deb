#include "schedule/unroll.hpp"

#include <map>

#include "base/text.hpp"

namespace isobit::schedule {

Kernel unrolled(const Kernel& kernel, int index, int factor) {
  Kernel result = kernel;
  result.program.clear();
  result.extents[index] = floordiv(kernel.extents[index], factor);
  std::map<std::string, int> known;
  for (int copy = 0; copy < factor; ++copy) {
    const Expr value = Expr::index(index, result.extents[index]) * factor + copy;
    std::vector<int> renumbered;
    for (Instruction instruction : kernel.program) {
      instruction.offset = instruction.offset.with_index(index, value);
      for (Expr& guard : instruction.guards) guard = guard.with_index(index, value);
      std::erase_if(instruction.guards, [](const Expr& guard) { return guard.is_nonnegative(); });
      for (int& operand : instruction.operands) operand = renumbered[operand];
      const std::string key =
          format("{} {} {} {} {} {} {} {}", static_cast<int>(instruction.kind), name_of(instruction.dtype),
                 name_of(instruction.fn), join(instruction.operands), instruction.slot, to_string(instruction.offset),
                 to_string(instruction.guards), instruction.value.data);
      const auto [entry, is_new] = known.emplace(key, static_cast<int>(result.program.size()));
      if (is_new) result.program.push_back(std::move(instruction));
      renumbered.push_back(entry->second);
    }
  }
  return result;
}

}  // namespace isobit::schedule
