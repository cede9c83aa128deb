// An engine's description as JSON, with figures at its typical shape.
#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "engine/state.hpp"
#include "schedule/memory.hpp"

namespace isobit {
namespace {

using schedule::Buffer;
using schedule::Kernel;
using schedule::Plan;

template <class Range, class Show>
std::string json_list(const Range& items, Show show) {
  return "[" + join(items, ", ", show) + "]";
}

std::string describe_ports(const std::vector<schedule::PortPlan>& ports, const Plan& plan) {
  const auto size_text = [&](const Expr& size) {
    return size.constant() ? to_string(size) : json_string(to_string(size, plan.symbols));
  };
  return json_list(ports, [&](const schedule::PortPlan& port) {
    return format(R"({{"name": {}, "dtype": "{}", "shape": {}}})", json_string(port.name), name_of(port.dtype),
                  json_list(port.shape, size_text));
  });
}

/// By output, the axes whose sizes only a run can find.
std::string describe_data_dependence(const Plan& plan) {
  std::vector<bool> is_given(plan.symbols.size());
  for (const schedule::PortPlan& input : plan.inputs) {
    for (const Expr& size : input.shape)
      size.for_each_variable([&](const Atom& symbol) { is_given[symbol.id] = true; });
  }
  std::vector<std::string> entries;
  for (const schedule::PortPlan& output : plan.outputs) {
    Ints axes;
    for (int axis = 0; axis < std::ssize(output.shape); ++axis) {
      bool is_known = true;
      output.shape[axis].for_each_variable([&](const Atom& symbol) { is_known = is_known && is_given[symbol.id]; });
      if (!is_known) axes.push_back(axis);
    }
    if (!axes.empty()) entries.push_back(format("{}: {}", json_string(output.name), to_string(axes)));
  }
  return "{" + join(entries) + "}";
}

std::string describe_profile(const Profile& profile) {
  return "{" +
         join(profile, ", ",
              [](const auto& entry) {
                const auto& [name, range] = entry;
                return format(R"({}: {{"min": {}, "opt": {}, "max": {}}})", json_string(name), to_string(range.min),
                              to_string(range.opt), to_string(range.max));
              }) +
         "}";
}

double value_of(const Expr& size, const Ints& symbols) {
  return static_cast<double>(std::max<std::int64_t>(size.evaluate(symbols), 0));
}

double operations_of(const Kernel& kernel, const Ints& symbols) {
  double results = 1;
  for (const Expr& extent : kernel.extents) results *= value_of(extent, symbols);
  if (kernel.is<schedule::Contraction>())
    return 2 * results *
           value_of(kernel.as<schedule::Contraction>().channels * kernel.as<schedule::Contraction>().tap_count(),
                    symbols);
  if (!kernel.is<schedule::Attention>()) return 0;
  const double width = value_of(kernel.extents.back(), symbols);
  return 2 * results / width * value_of(kernel.as<schedule::Attention>().keys, symbols) *
         (width + static_cast<double>(kernel.as<schedule::Attention>().depth));
}

/// Each buffer once, but of one that the program reads or writes no more than an element per access.
double bytes_moved(const Plan& plan, const Kernel& kernel, const Ints& symbols) {
  double iterations = 1;
  for (const Expr& extent : kernel.extents) iterations *= value_of(extent, symbols);
  double bytes = 0;
  for (int slot = 0; slot < std::ssize(kernel.buffers); ++slot) {
    const Buffer& buffer = plan.buffers[kernel.buffers[slot]];
    const auto accesses = static_cast<double>(std::ranges::count(kernel.program, slot, &schedule::Instruction::slot));
    const double elements = value_of(buffer.elements, symbols);
    const bool is_operand =
        accesses == 0 || (kernel.is<schedule::Contraction>() && slot == kernel.as<schedule::Contraction>().a.slot);
    bytes += (is_operand ? elements : std::min(elements, accesses * iterations)) *
             static_cast<double>(size_of(buffer.dtype));
  }
  return bytes;
}

std::string describe_memory(const Plan& plan, const engine::TypicalSizes& typical) {
  std::size_t weights = 0;
  for (const Buffer& buffer : plan.buffers) weights += buffer.kind == Buffer::Kind::constant ? buffer.data.bytes() : 0;
  // What comes after a step that finds sizes is laid out only once it has.
  const auto end = std::ranges::find_if(plan.kernels, engine::finds_sizes) - plan.kernels.begin();
  const schedule::MemoryPlan memory =
      schedule::plan_memory(plan, 0, typical.valid ? static_cast<int>(end) : 0, typical.symbols);
  return format(R"({{"weights": {}, "workspace": {}, "buffers": {}}})", weights, memory.bytes,
                json_list(memory.entries, [&](const schedule::MemoryPlan::Entry& entry) {
                  const Buffer& buffer = plan.buffers[entry.buffer];
                  return format(R"({{"offset": {}, "bytes": {}, "first": {}, "last": {}}})", entry.offset, entry.bytes,
                                buffer.first, buffer.last);
                }));
}

std::string describe_plugin(const PluginInfo& plugin) {
  return format(R"({{"name": {}, "version": {}}})", json_string(plugin.name), json_string(plugin.version));
}

}  // namespace

std::string Engine::describe() const {
  static constexpr std::array<std::string_view, 3> kPrecisions{"model", "fp16", "bf16"};
  const Plan& plan = state_->plan();
  const Ints& symbols = state_->typical.symbols;
  int step = 0;
  const std::string kernels = json_list(plan.kernels, [&](const Kernel& kernel) {
    const std::string fused = json_list(kernel.origins, [&](int origin) {
      return format(R"({{"name": {}, "type": {}}})", json_string(plan.origins[origin].name),
                    json_string(plan.origins[origin].type));
    });
    std::string configuration = state_->compiled->executable->configuration(step++);
    if (kernel.is_host_step())
      configuration = kernel.is<schedule::PluginStep>() ? kernel.as<schedule::PluginStep>().call->name : "on the host";
    return format(R"({{"kind": "{}", "config": {}, "shape": "{}", "fused": {}, "flops": {:.0f}, "bytes": {:.0f}}})",
                  name_of(kernel.kind()), json_string(configuration), schedule::shape_text(kernel, symbols), fused,
                  operations_of(kernel, symbols), bytes_moved(plan, kernel, symbols));
  });
  return format(
      R"({{"target": "{}", "arithmetic": {}, "precision": "{}", "fingerprint": "{}", "inputs": {}, "outputs": {}, "data_dependent": {}, "profiles": {}, "plugins": {}, "kernels": {}, "memory": {}}})",
      target(), json_string(arithmetic()), kPrecisions.at(static_cast<std::size_t>(state_->module.settings.precision)),
      fingerprint(), describe_ports(plan.inputs, plan), describe_ports(plan.outputs, plan),
      describe_data_dependence(plan), json_list(state_->module.profiles, describe_profile),
      json_list(plugins(), describe_plugin), kernels, describe_memory(plan, state_->typical));
}

}  // namespace isobit
