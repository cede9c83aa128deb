#include "engine/assemble.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "engine/cache.hpp"
#include "engine/state.hpp"
#include "schedule/memory.hpp"
#include "schedule/schedule.hpp"

namespace isobit::engine {
namespace {

std::vector<TensorInfo> describe_ports(const std::vector<schedule::PortPlan>& ports) {
  std::vector<TensorInfo> infos;
  for (const schedule::PortPlan& port : ports) {
    TensorInfo& info = infos.emplace_back(TensorInfo{port.name, port.dtype, {}});
    for (const Expr& size : port.shape) info.shape.push_back(size.constant().value_or(-1));
  }
  return infos;
}

/// The bytes for inner tensors at the largest shapes of the profiles, up to the first step that finds sizes. Profiles
/// that leave a size open do not count.
std::int64_t largest_arena(const schedule::Plan& plan, const std::vector<Profile>& profiles) {
  const auto end = static_cast<int>(std::ranges::find_if(plan.kernels, finds_sizes) - plan.kernels.begin());
  std::int64_t bytes = 0;
  for (Profile profile : profiles.empty() ? std::vector<Profile>(1) : profiles) {
    for (auto& [name, range] : profile) range.opt = range.max;
    const TypicalSizes sizes = typical_sizes(plan, {profile});
    if (!sizes.guessed && sizes.valid)
      bytes = std::max(bytes, schedule::plan_memory(plan, 0, end, sizes.symbols).bytes);
  }
  return bytes;
}

void check_workspace(const schedule::Plan& plan, const Module& module) {
  if (module.workspace == 0) return;
  if (const std::int64_t bytes = largest_arena(plan, module.profiles);
      static_cast<std::size_t>(bytes) > module.workspace) {
    fail(
        "the model needs {} bytes for inner tensors, and workspace is {}. Raise workspace, or lower the largest shape.",
        bytes, module.workspace);
  }
}

/// On a GPU, growing would pause a run. A profile whose largest shape could never run is no error before one tries.
std::int64_t expected_arena(const schedule::Plan& plan, const Module& module) {
  try {
    return largest_arena(plan, module.profiles);
  } catch (const Error&) {
    return 0;
  }
}

/// Throws unless `given` holds each plugin that the graph calls, in the version that it was built with.
std::vector<PluginInfo> needed_plugins(const ir::Graph& graph, const Plugins& given) {
  std::set<std::pair<std::string, std::string>> called;
  for (const auto& call : ir::plugin_calls(graph)) called.emplace(call->name, call->version);
  std::vector<PluginInfo> needed;
  std::vector<std::string> missing;
  for (const auto& [name, version] : called) {
    needed.push_back({name, version});
    const std::shared_ptr<const Plugin> plugin = find_plugin(given, name);
    if (plugin && plugin->version() == version) continue;
    missing.push_back(format("'{}' in version '{}'{}", name, version,
                             plugin ? format(" (the one passed has version '{}')", plugin->version()) : ""));
  }
  if (!missing.empty())
    fail("the engine needs the plugins {}. Pass them in plugins, or build it again with those you have.",
         join(missing, ", "));
  return needed;
}

std::string fingerprint_of(const Module& module) {
  const bool arithmetic_matters = module.settings.arithmetic != kIeee && canonical::uses_tensor_cores(module.graph);
  return hash_text(format("{} {} {}", module.settings.numerics_version,
                          arithmetic_matters ? module.settings.arithmetic : kIeee,
                          canonical::structural_hash(module.graph, module.own_outputs).hex()))
      .hex();
}

/// Moves the graph's weights into `state.weights`. A CPU engine keeps only their packed form where it can.
schedule::Plan schedule_module(Engine::State& state, const Processor& processor, const Host& host) {
  Module& module = state.module;
  const canonical::Evaluator evaluate = host.evaluator();
  const canonical::Evaluator pack = [&](const ir::Graph& packing) {
    std::vector<Tensor> packed = evaluate(packing);
    if (!processor.target) state.weights.learn(packing, packed);
    return packed;
  };
  ir::Graph graph = narrow_to_profiles(module.graph, module.profiles);
  state.weights.take_from(module.graph);
  const schedule::Traits traits = processor.target ? cuda::kTraits : cpu::traits_of(host.isa());
  const auto narrowed = [&](ir::Graph g) { return canonical::fold_constants(std::move(g), evaluate); };
  const auto arithmetic = [&](ir::Graph g) {
    return canonical::apply_arithmetic(std::move(g), module.settings.arithmetic != kIeee, traits.float32_attention);
  };
  graph = ir::run_passes(std::move(graph), {{"narrow", narrowed}, {"arithmetic", arithmetic}}, host.dump());
  return schedule::make_plan(std::move(graph), {traits, module.seed, pack}, host.dump());
}

/// Once they are on a GPU.
void drop_host_constants(schedule::Plan& plan) {
  for (schedule::Buffer& buffer : plan.buffers) buffer.data = {.dtype = buffer.data.dtype, .shape = buffer.data.shape};
}

}  // namespace

Engine assemble(Module module, const Processor& processor, const Host& host, const LoadOptions& options, Tune tune) {
  const Observer& observer = options.observer;
  Cache cache(cache_folder(options.cache, options.use_cache), std::move(module.artifacts));
  auto state = std::make_shared<Engine::State>(Engine::State{.module = std::move(module), .opened_with = options});
  state->opened_with.observer = {};
  const Module& kept = state->module;
  state->plugins = needed_plugins(kept.graph, options.plugins);
  state->fingerprint = fingerprint_of(kept);
  state->target = processor.name();

  if (observer.progress) observer.progress("scheduling", 0, 1);
  const auto plan = std::make_shared<schedule::Plan>(schedule_module(*state, processor, host));
  check_workspace(*plan, kept);
  if (observer.progress) observer.progress("scheduling", 1, 1);
  state->inputs = describe_ports(plan->inputs);
  state->outputs = describe_ports(plan->outputs);
  state->typical = typical_sizes(*plan, kept.profiles);

  if (processor.target) {
    if (state->typical.guessed)
      tell(observer, Severity::note,
           "Some inputs have no shape profile, so kernels are chosen for one sample of a guessed size. Pass shapes to "
           "tune for yours.");
    state->backend = cuda::create_backend({*processor.target, processor.device, tune, kept.seed, !options.strict,
                                           options.nvrtc, &cache, host.pool().get(), &observer, &host.dump()});
  } else {
    state->backend = cpu::create_backend(host.isa(), host.pool(), kept.seed);
  }
  state->compiled = std::make_unique<CompiledPlan>(
      plan, *state->backend, state->typical.valid ? state->typical.symbols : Ints{}, options.plugins);
  if (processor.target) {
    state->compiled->expected_arena = expected_arena(*plan, kept);
    drop_host_constants(*plan);
  }
  state->module.artifacts = cache.finish(observer);
  return Engine(std::move(state));
}

Engine assemble_on_cpu(ir::Graph graph, std::string_view arithmetic, const Host& host, const Plugins& plugins) {
  return assemble({.graph = std::move(graph), .settings = {.arithmetic = std::string(arithmetic)}}, {}, host,
                  {.use_cache = false, .plugins = plugins}, Tune::none);
}

}  // namespace isobit::engine
