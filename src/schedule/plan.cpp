#include "schedule/plan.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"

namespace isobit::schedule {

using Kind = Instruction::Kind;

std::string_view name_of(Kernel::Kind kind) {
  static constexpr std::array<std::string_view, 14> kNames{
      "pointwise", "reduction", "contraction", "attention", "paged_attention", "scan",    "sort",
      "suppress",  "pool_bins", "fft",         "scatter",   "measure",         "control", "plugin"};
  return kNames.at(static_cast<std::size_t>(kind));
}

Ints symbols_defined_by(const Kernel& kernel) {
  if (kernel.is<Measure>()) return {kernel.as<Measure>().symbol};
  return kernel.is<Control>() ? kernel.as<Control>().symbols : Ints{};
}

std::span<const Shape> argument_shapes(const Kernel& kernel) {
  if (kernel.is<Control>()) return kernel.as<Control>().argument_shapes;
  if (kernel.is<PluginStep>()) return kernel.as<PluginStep>().argument_shapes;
  return {};
}

void find_lifetimes(Plan& plan) {
  for (Buffer& buffer : plan.buffers) buffer.first = buffer.last = -1;
  for (int step = 0; step < std::ssize(plan.kernels); ++step) {
    for (const int id : plan.kernels[step].buffers) {
      Buffer& buffer = plan.buffers[id];
      if (buffer.first < 0) buffer.first = step;
      // The next turn reads again what an invariant kernel leaves for the others.
      const bool lasts = buffer.first < plan.invariant_kernels && step >= plan.invariant_kernels;
      buffer.last = lasts ? static_cast<int>(plan.kernels.size()) - 1 : step;
    }
  }
}

std::string shape_text(const Kernel& kernel, std::span<const std::int64_t> symbols) {
  std::string text = join(evaluate(kernel.extents, symbols), "x");
  if (kernel.is<Attention>()) return text + format(" over {} keys", kernel.as<Attention>().keys.evaluate(symbols));
  if (!kernel.is<Contraction>()) return text;
  Ints terms = kernel.as<Contraction>().taps;
  terms.push_back(kernel.as<Contraction>().channels.evaluate(symbols));
  return text + " over " + join(terms, "x");
}

std::vector<std::uint32_t> index_masks(const Kernel& kernel) {
  std::vector<std::uint32_t> masks;
  for (const Instruction& instruction : kernel.program) {
    std::uint32_t mask = instruction.kind == Kind::accumulator ? ~0U : 0;
    const auto note = [&](const Atom& variable) {
      if (variable.kind == Atom::Kind::index) mask |= 1U << static_cast<unsigned>(variable.id);
    };
    instruction.offset.for_each_variable(note);
    for (const Expr& guard : instruction.guards) guard.for_each_variable(note);
    for (const int operand : instruction.operands) mask |= masks[operand];
    if (instruction.kind == Kind::reduce) mask = (1U << (kernel.extents.size() - 1)) - 1;
    masks.push_back(mask);
  }
  return masks;
}

std::vector<int> instructions_of(const Kernel& kernel, Kind kind) {
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(kernel.program); ++i) {
    if (kernel.program[i].kind == kind) positions.push_back(i);
  }
  return positions;
}

std::vector<int> reduction_stores(const Kernel& kernel, bool at_each_position) {
  const std::vector<std::uint32_t> masks = index_masks(kernel);
  std::vector<int> stores = stores_of(kernel);
  std::erase_if(
      stores, [&](int store) { return ((masks[store] >> (kernel.extents.size() - 1) & 1U) != 0) != at_each_position; });
  return stores;
}

std::vector<bool> needed_for(const Program& program, const std::vector<int>& roots) {
  std::vector<bool> needed(program.size());
  for (const int root : roots) needed[root] = true;
  for (int i = static_cast<int>(program.size()) - 1; i >= 0; --i) {
    if (!needed[i] || (program[i].kind == Kind::reduce && std::ranges::count(roots, i) == 0)) continue;
    for (const int operand : program[i].operands) needed[operand] = true;
  }
  return needed;
}

bool reduces_adjacent_elements(const Kernel& kernel) {
  const int position = static_cast<int>(kernel.extents.size()) - 1;
  if (position == 0) return true;
  // A load that all of that axis shares, as one factor of a product does, suits either way.
  for (const Instruction& instruction : kernel.program) {
    const Expr& offset = instruction.offset;
    if (instruction.kind == Kind::load && offset.uses_index(position) && offset.uses_index(position - 1))
      return offset.stride_of(position - 1) != Expr(1);
  }
  return true;
}

}  // namespace isobit::schedule
