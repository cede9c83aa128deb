#include "engine/compiled_plan.hpp"

#include "base/text.hpp"
#include "engine/profiles.hpp"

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

std::vector<Segment> segments_of(const schedule::Plan& plan, bool is_body) {
  // A run has one first segment, and any number of others.
  constexpr std::int64_t kMostForFirst = std::int64_t{8} << 30;
  constexpr std::int64_t kMostForOthers = std::int64_t{64} << 20;
  std::vector<Segment> segments;
  const auto count = static_cast<int>(plan.kernels.size());
  for (int first = 0, step = 0; step <= count; ++step) {
    if (step < count && !finds_sizes(plan.kernels[step])) continue;
    const std::int64_t most = first == 0 && !is_body ? kMostForFirst : kMostForOthers;
    segments.push_back({first, step, schedule::plan_memory_at_bounds(plan, first, step, most)});
    first = step + 1;
  }
  return segments;
}

/// Copies those that `uploads` lacks into one allocation.
void upload_constants(const schedule::Plan& plan, const schedule::Backend& backend, Uploads& uploads) {
  const auto room = [](std::size_t bytes) {
    return round_up(static_cast<std::int64_t>(bytes), schedule::kBufferAlignment);
  };
  std::vector<Uploads::iterator> missing;
  std::int64_t bytes = 0;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.kind != Buffer::Kind::constant) continue;
    const auto [upload, is_new] = uploads.try_emplace({buffer.data.data, buffer.data.bytes()});
    if (buffer.data.memory != Memory::host) upload->second = {buffer.data.owner, buffer.data.data};
    if (!is_new || upload->second) continue;
    missing.push_back(upload);
    bytes += room(buffer.data.bytes());
  }
  if (missing.empty()) return;
  const Tensor memory = backend.allocate_lasting(bytes);
  char* next = memory.as<char>();
  for (const Uploads::iterator& upload : missing) {
    const auto [source, size] = upload->first;
    upload->second = {memory.owner, next};
    backend.copy(next, source, size, nullptr);
    next += room(size);
  }
  backend.synchronize(nullptr);
}

}  // namespace

CompiledPlan::CompiledPlan(std::shared_ptr<const schedule::Plan> source, schedule::Backend& backend,
                           std::span<const std::int64_t> typical, const Plugins& plugins, Uploads* uploads,
                           bool is_body)
    : plan(std::move(source)),
      plugin_kernels(prepare_plugins(*plan, plugins, backend.memory())),
      executable(backend.compile(*plan, typical)),
      constants(plan->buffers.size()),
      segments(segments_of(*plan, is_body)) {
  Uploads own_uploads;
  if (uploads == nullptr) uploads = &own_uploads;
  for (int step = 0; step < std::ssize(plan->kernels); ++step) {
    if (!plan->kernels[step].is<schedule::Control>()) continue;
    const auto& control = plan->kernels[step].as<schedule::Control>();
    const Ints inside = control.count ? typical_symbols_in(control, typical) : Ints{};
    for (const auto& body : control.bodies) bodies[step].emplace_back(body, backend, inside, plugins, uploads, true);
  }
  if (!backend.can_run()) return;
  const bool is_on_host = backend.memory() == Memory::host;
  if (!is_on_host) upload_constants(*plan, backend, *uploads);
  for (std::size_t id = 0; id < constants.size(); ++id) {
    if (plan->buffers[id].kind != Buffer::Kind::constant) continue;
    const Tensor& data = plan->buffers[id].data;
    constants[id] = is_on_host ? std::shared_ptr<void>(data.owner, data.data) : uploads->at({data.data, data.bytes()});
  }
}

std::vector<Ints> axes_from_data(const schedule::Plan& plan) {
  std::vector<bool> is_given(plan.symbols.size());
  for (const schedule::PortPlan& input : plan.inputs) {
    for (const Expr& size : input.shape)
      size.for_each_variable([&](const Atom& symbol) { is_given[symbol.id] = true; });
  }
  std::vector<Ints> all;
  for (const schedule::PortPlan& output : plan.outputs) {
    Ints& axes = all.emplace_back();
    for (int axis = 0; axis < std::ssize(output.shape); ++axis) {
      bool is_known = true;
      output.shape[axis].for_each_variable([&](const Atom& symbol) { is_known = is_known && is_given[symbol.id]; });
      if (!is_known) axes.push_back(axis);
    }
  }
  return all;
}

std::string place_of(const schedule::Plan& plan, const schedule::Kernel& kernel) {
  return kernel.origins.empty() ? "the model" : format("node '{}'", plan.origins[kernel.origins[0]].name);
}

}  // namespace isobit::engine
