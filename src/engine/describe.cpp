// An engine's description as JSON, with figures at each profile's typical shape.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "engine/state.hpp"
#include "schedule/memory.hpp"

namespace isobit {
namespace {

using schedule::Buffer;
using schedule::Kernel;
using schedule::Plan;

using Json = nlohmann::ordered_json;

template <class Range, class Describe>
Json list_of(const Range& items, Describe describe) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(describe(item));
  return list;
}

Json describe_ports(const std::vector<schedule::PortPlan>& ports, const Plan& plan) {
  const auto describe_size = [&](const Expr& size) {
    const std::optional<std::int64_t> fixed = size.constant();
    return fixed ? Json(*fixed) : Json(to_string(size, plan.symbols));
  };
  return list_of(ports, [&](const schedule::PortPlan& port) {
    return Json{{"name", port.name}, {"dtype", name_of(port.dtype)}, {"shape", list_of(port.shape, describe_size)}};
  });
}

Json describe_data_dependence(const Plan& plan) {
  Json entries = Json::object();
  const std::vector<Ints> axes = engine::axes_from_data(plan);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (!axes[i].empty()) entries[plan.outputs[i].name] = axes[i];
  }
  return entries;
}

Json describe_profile(const Profile& profile) {
  Json ranges = Json::object();
  for (const auto& [name, range] : profile) ranges[name] = {{"min", range.min}, {"opt", range.opt}, {"max", range.max}};
  return ranges;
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

/// A whole number wherever one can hold it.
Json count_of(double amount) { return amount < 0x1p63 ? Json(static_cast<std::int64_t>(amount)) : Json(amount); }

std::string host_configuration(const Kernel& kernel, const Ints& symbols) {
  if (kernel.is<schedule::PluginStep>()) return kernel.as<schedule::PluginStep>().call->name;
  if (finds_sizes(kernel)) return "on the host";
  const auto& loop = kernel.as<schedule::Control>();
  const Plan& body = *loop.bodies[0];
  return format("turns: {}, kernels in each: {}", loop.count.value_or(0).evaluate(symbols),
                std::ssize(body.kernels) - body.invariant_kernels);
}

Json describe_kernel(const engine::ProfilePlan& owner, int step) {
  const Plan& plan = *owner.compiled.plan;
  const Kernel& kernel = plan.kernels[step];
  const Ints& symbols = owner.typical.symbols;
  std::string configuration = owner.compiled.executable->configuration(step);
  if (kernel.is_host_step()) configuration = host_configuration(kernel, symbols);
  const auto describe_origin = [&](int origin) {
    return Json{{"name", plan.origins[origin].name}, {"type", plan.origins[origin].type}};
  };
  return {{"profile", owner.profile},
          {"variant", owner.variant},
          {"kind", name_of(kernel.kind())},
          {"config", configuration},
          {"shape", schedule::shape_text(kernel, symbols)},
          {"fused", list_of(kernel.origins, describe_origin)},
          {"flops", count_of(operations_of(kernel, symbols))},
          {"bytes", count_of(bytes_moved(plan, kernel, symbols))}};
}

/// `workspace` and `buffers` are what the first profile needs at its typical shape.
Json describe_memory(const Engine::State& state) {
  const engine::ProfilePlan& first = state.plans[0];
  const Plan& plan = *first.compiled.plan;
  // What comes after a step that finds sizes is laid out only once it has.
  const int end = first.typical.valid ? first.compiled.segments[0].end : 0;
  const schedule::MemoryPlan memory = schedule::plan_memory(plan, 0, end, first.typical.symbols);
  const auto describe_entry = [&](const schedule::MemoryPlan::Entry& entry) {
    const Buffer& buffer = plan.buffers[entry.buffer];
    return Json{{"offset", entry.offset}, {"bytes", entry.bytes}, {"first", buffer.first}, {"last", buffer.last}};
  };
  return {{"weights", state.weight_bytes},
          {"workspace", memory.bytes},
          {"reserved", state.reserved_bytes()},
          {"buffers", list_of(memory.entries, describe_entry)}};
}

}  // namespace

std::string Engine::describe() const {
  static constexpr std::array<std::string_view, 4> kPrecisions{"model", "fp16", "bf16", "tf32"};
  static constexpr std::array<std::string_view, 4> kQuantisations{"none", "int8", "fp8", "int4"};
  const Plan& interface = state_->interface;
  Json kernels = Json::array();
  for (const engine::ProfilePlan& plan : state_->plans) {
    for (int step = 0; step < std::ssize(plan.compiled.plan->kernels); ++step)
      kernels.push_back(describe_kernel(plan, step));
  }
  const auto describe_plugin = [](const PluginInfo& plugin) {
    return Json{{"name", plugin.name}, {"version", plugin.version}};
  };
  const auto describe_state = [&](schedule::StatePair pair) {
    return Json{{"input", interface.inputs[pair.input].name},
                {"output", interface.outputs[pair.output].name},
                {"in_place", state_->updates_in_place(pair)}};
  };
  const Json description{{"target", target()},
                         {"arithmetic", arithmetic()},
                         {"precision", kPrecisions.at(static_cast<std::size_t>(state_->module.settings.precision))},
                         {"quantize", kQuantisations.at(static_cast<std::size_t>(state_->module.settings.quantize))},
                         {"fingerprint", fingerprint()},
                         {"inputs", describe_ports(interface.inputs, interface)},
                         {"outputs", describe_ports(interface.outputs, interface)},
                         {"state", list_of(state_->state_pairs, describe_state)},
                         {"data_dependent", describe_data_dependence(interface)},
                         {"profiles", list_of(state_->module.profiles, describe_profile)},
                         {"plugins", list_of(plugins(), describe_plugin)},
                         {"kernels", std::move(kernels)},
                         {"memory", describe_memory(*state_)}};
  return description.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace isobit
