#include "engine/compiled_plan.hpp"

#include "base/text.hpp"
#include "schedule/memory.hpp"

namespace isobit::engine {
namespace {

using schedule::Buffer;

std::map<int, Plugin::Kernel> prepare_plugins(const schedule::Plan& plan, const Plugins& plugins, Memory memory) {
  std::map<int, Plugin::Kernel> kernels;
  for (int step = 0; step < std::ssize(plan.kernels); ++step) {
    if (!plan.kernels[step].is<schedule::PluginStep>()) continue;
    const auto& call = plan.kernels[step].as<schedule::PluginStep>().call;
    const std::shared_ptr<const Plugin> plugin = find_plugin(plugins, call->name);
    invariant(plugin != nullptr, "a plugin is missing");
    kernels[step] = plugin->prepare(call->attributes, memory);
    if (kernels[step]) continue;
    fail("{} needs the plugin '{}', which has no code for the {}. Add that code{}.", place_of(plan, plan.kernels[step]),
         call->name, memory == Memory::host ? "CPU" : "GPU",
         memory == Memory::host ? R"(, or use target="cuda" without calibrate)" : R"(, or use target="cpu")");
  }
  return kernels;
}

}  // namespace

CompiledPlan::CompiledPlan(std::shared_ptr<const schedule::Plan> source, schedule::Backend& backend,
                           std::span<const std::int64_t> typical, const Plugins& plugins)
    : plan(std::move(source)),
      plugin_kernels(prepare_plugins(*plan, plugins, backend.memory())),
      executable(backend.compile(*plan, typical)),
      constants(plan->buffers.size()) {
  for (int step = 0; step < std::ssize(plan->kernels); ++step) {
    if (!plan->kernels[step].is<schedule::Control>()) continue;
    for (const auto& body : plan->kernels[step].as<schedule::Control>().bodies)
      bodies[step].emplace_back(body, backend, std::span<const std::int64_t>(), plugins);
  }
  if (!backend.can_run()) return;
  const auto room = [](const Buffer& buffer) {
    return round_up(static_cast<std::int64_t>(buffer.data.bytes()), schedule::kBufferAlignment);
  };
  const bool uploads = backend.memory() != Memory::host;
  std::int64_t bytes = 0;
  for (const Buffer& buffer : plan->buffers)
    bytes += uploads && buffer.kind == Buffer::Kind::constant ? room(buffer) : 0;
  constant_memory = backend.allocate_lasting(bytes);
  char* next = constant_memory.as<char>();
  for (std::size_t id = 0; id < constants.size(); ++id) {
    const Buffer& buffer = plan->buffers[id];
    if (buffer.kind != Buffer::Kind::constant) continue;
    constants[id] = uploads ? next : buffer.data.data;
    if (!uploads) continue;
    backend.copy(next, buffer.data.data, buffer.data.bytes(), nullptr);
    next += room(buffer);
  }
  backend.synchronize(nullptr);
}

std::string place_of(const schedule::Plan& plan, const schedule::Kernel& kernel) {
  return kernel.origins.empty() ? "the model" : format("node '{}'", plan.origins[kernel.origins[0]].name);
}

}  // namespace isobit::engine
