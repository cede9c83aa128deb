// A plan as text, for dumps.
#include <array>

#include "base/text.hpp"
#include "ir/plugin.hpp"
#include "schedule/plan.hpp"

namespace isobit::schedule {
namespace {

std::string instruction_text(const Plan& plan, const Kernel& kernel, const Instruction& instruction) {
  using Kind = Instruction::Kind;
  const std::string offset = to_string(instruction.offset, plan.symbols);
  const auto element = [&] { return format("b{}[{}]", kernel.buffers[instruction.slot], offset); };
  std::string text;
  switch (instruction.kind) {
    case Kind::literal: text = format("{}", real_at(instruction.value, 0)); break;
    case Kind::position: text = offset; break;
    case Kind::accumulator: text = "accumulator"; break;
    case Kind::load: text = "load " + element(); break;
    case Kind::map: text = name_of(instruction.fn); break;
    case Kind::choose: text = "choose"; break;
    case Kind::reduce: text = format("reduce.{}", name_of(instruction.fn)); break;
    case Kind::store: text = "store " + element(); break;
  }
  for (const int operand : instruction.operands) text += format(" %{}", operand);
  if (!instruction.guards.empty()) text += format(" if {} >= 0", to_string(instruction.guards, plan.symbols));
  return format("{} : {}", text, name_of(instruction.dtype));
}

std::string kernel_text(const Plan& plan, const Kernel& kernel) {
  std::string text = format("{} {} on {}", name_of(kernel.kind()), to_string(kernel.extents, plan.symbols),
                            join(kernel.buffers, " ", [](int buffer) { return format("b{}", buffer); }));
  if (kernel.is<PluginStep>()) text += " calls " + kernel.as<PluginStep>().call->name;
  if (kernel.is<Control>() && kernel.as<Control>().count)
    text += format(" for {} turns", to_string(*kernel.as<Control>().count, plan.symbols));
  text += '\n';
  for (std::size_t i = 0; i < kernel.program.size(); ++i)
    text += format("  %{} = {}\n", i, instruction_text(plan, kernel, kernel.program[i]));
  if (!kernel.is<Control>()) return text;
  for (const auto& body : kernel.as<Control>().bodies) text += "{\n" + to_string(*body) + "}\n";
  return text;
}

}  // namespace

std::string to_string(const Plan& plan) {
  static constexpr std::array<std::string_view, 5> kKinds{"input", "output", "constant", "temporary", "result"};
  std::string text;
  for (std::size_t id = 0; id < plan.buffers.size(); ++id) {
    const Buffer& buffer = plan.buffers[id];
    text += format("b{} = {} : {} [{}]\n", id, kKinds.at(static_cast<std::size_t>(buffer.kind)), name_of(buffer.dtype),
                   to_string(buffer.elements, plan.symbols));
  }
  for (int step = 0; step < std::ssize(plan.kernels); ++step) {
    if (step != 0 && step == plan.invariant_kernels) text += "in each turn:\n";
    text += kernel_text(plan, plan.kernels[step]);
  }
  return text;
}

}  // namespace isobit::schedule
