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

schedule::Plan interface_of(const ir::Graph& graph) {
  schedule::Plan interface;
  interface.symbols = graph.symbols;
  for (const ir::Port& port : graph.inputs)
    interface.inputs.push_back({port.name, graph[port.id].dtype, graph[port.id].shape, -1});
  for (const ir::Port& port : graph.outputs)
    interface.outputs.push_back({port.name, graph[port.id].dtype, graph[port.id].shape, -1});
  return interface;
}

/// At the profile's largest shapes, up to the first step that finds sizes. A profile that leaves a size open passes.
void check_workspace(const schedule::Plan& plan, Profile profile, std::size_t workspace) {
  if (workspace == 0) return;
  for (auto& [name, range] : profile) range.opt = range.max;
  const TypicalSizes largest = typical_sizes(plan, profile);
  if (largest.guessed || !largest.valid) return;
  const auto end = static_cast<int>(std::ranges::find_if(plan.kernels, schedule::finds_sizes) - plan.kernels.begin());
  if (const std::int64_t bytes = schedule::plan_memory(plan, 0, end, largest.symbols).bytes;
      static_cast<std::size_t>(bytes) > workspace) {
    fail(
        "the model needs {} bytes for inner tensors, and workspace is {}. Raise workspace, or lower the largest shape.",
        bytes, workspace);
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

/// Replaces each tensor's memory by that of an earlier one with the same bytes.
void share_equal(std::vector<Tensor>& tensors, std::map<Hash, Tensor>& earlier) {
  for (Tensor& tensor : tensors) {
    const Tensor& first = earlier.try_emplace(hash_bytes(tensor.data, tensor.bytes()), tensor).first->second;
    tensor.data = first.data;
    tensor.owner = first.owner;
  }
}

/// A profile whose shapes the model refuses keeps the graph of them all, so that only a run at such a shape fails.
ir::Graph narrow_further(const ir::Graph& graph, const Profile& profile, const canonical::Evaluator& evaluate) {
  try {
    return canonical::fold_constants(narrow_to_profiles(graph, {profile}), evaluate);
  } catch (const Error&) {
    return graph;
  }
}

using Plans = std::vector<std::shared_ptr<schedule::Plan>>;

/// A plan for each profile, with their weights in common. Sets `state.interface`, and moves the graph's weights into
/// `state.weights`. A CPU engine keeps only their packed form where it can.
Plans schedule_module(Engine::State& state, const Processor& processor, const Host& host, const Observer& observer) {
  Module& module = state.module;
  const bool has_several = module.profiles.size() > 1;
  const canonical::Evaluator evaluate = host.evaluator();
  std::map<Hash, Tensor> computed;
  const canonical::Evaluator pack = [&](const ir::Graph& packing) {
    std::vector<Tensor> packed = evaluate(packing);
    if (has_several) share_equal(packed, computed);
    if (!processor.target) state.weights.learn(packing, packed);
    return packed;
  };
  ir::Graph graph = narrow_to_profiles(module.graph, module.profiles);
  state.weights.take_from(module.graph);
  const schedule::Traits traits = processor.target ? cuda::kTraits : cpu::traits_of(host.isa());
  const auto narrowed = [&](ir::Graph g) { return canonical::fold_constants(std::move(g), evaluate); };
  const auto arithmetic = [&](ir::Graph g) {
    if (canonical::has_open_heads(g)) {
      tell(observer, Severity::note,
           "The size of an attention's heads is open, so each run chooses a kernel for it and stores the whole mask. "
           "Fix that size in shapes to make it fast.");
    }
    return canonical::apply_arithmetic(std::move(g), module.settings.arithmetic != kIeee, traits.float32_attention,
                                       ir::numerics_of(module.settings.numerics_version));
  };
  graph = ir::run_passes(std::move(graph), {{"narrow", narrowed}, {"arithmetic", arithmetic}}, host.dump());
  state.interface = interface_of(graph);

  std::vector<ir::Graph> graphs;
  for (std::size_t i = 0; has_several && i < module.profiles.size(); ++i)
    graphs.push_back(narrow_further(graph, module.profiles[i], pack));
  if (!has_several) graphs.push_back(std::move(graph));
  graph = {};
  Plans plans;
  for (ir::Graph& each : graphs)
    plans.push_back(std::make_shared<schedule::Plan>(
        schedule::make_plan(std::move(each), {traits, module.seed, pack}, host.dump())));
  return plans;
}

std::size_t weight_bytes(const Plans& plans) {
  std::set<std::pair<const void*, std::size_t>> counted;
  std::size_t bytes = 0;
  for (std::vector<std::shared_ptr<const schedule::Plan>> pending(plans.begin(), plans.end()); !pending.empty();) {
    const auto plan = pending.back();
    pending.pop_back();
    for (const schedule::Buffer& buffer : plan->buffers) {
      if (buffer.kind == schedule::Buffer::Kind::constant &&
          counted.emplace(buffer.data.data, buffer.data.bytes()).second)
        bytes += buffer.data.bytes();
    }
    for (const schedule::Kernel& kernel : plan->kernels) {
      if (const auto* control = std::get_if<schedule::Control>(&kernel.work))
        pending.insert(pending.end(), control->bodies.begin(), control->bodies.end());
    }
  }
  return bytes;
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
  state->obstacle_note = processor.obstacle_note();

  if (observer.progress) observer.progress("scheduling", 0, 1);
  const Plans plans = schedule_module(*state, processor, host, observer);
  std::vector<TypicalSizes> typical;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Profile profile = kept.profiles.empty() ? Profile() : kept.profiles[i];
    check_workspace(*plans[i], profile, kept.workspace);
    typical.push_back(typical_sizes(*plans[i], profile));
  }
  if (observer.progress) observer.progress("scheduling", 1, 1);
  state->weight_bytes = weight_bytes(plans);
  state->inputs = describe_ports(state->interface.inputs);
  state->outputs = describe_ports(state->interface.outputs);

  if (processor.target) {
    if (std::ranges::any_of(typical, &TypicalSizes::guessed))
      tell(observer, Severity::note,
           "Some inputs have no shape profile, so kernels are chosen for one sample of a guessed size. Pass shapes to "
           "tune for yours.");
    state->backend = cuda::create_backend({*processor.target, processor.device, tune, kept.seed, !options.strict,
                                           options.nvrtc, &cache, host.pool().get(), &observer, &host.dump()});
  } else {
    state->backend = cpu::create_backend(host.isa(), host.pool(), kept.seed);
  }
  Uploads uploads;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    state->plans.push_back(
        {typical[i], CompiledPlan(plans[i], *state->backend, typical[i].valid ? typical[i].symbols : Ints{},
                                  options.plugins, &uploads)});
  }
  if (processor.target) {
    for (const auto& plan : plans) drop_host_constants(*plan);
  }
  state->module.artifacts = cache.finish(observer);
  return Engine(std::move(state));
}

Engine assemble_on_cpu(ir::Graph graph, std::string_view arithmetic, const Host& host, const Plugins& plugins) {
  return assemble({.graph = std::move(graph), .settings = {.arithmetic = std::string(arithmetic)}}, {}, host,
                  {.use_cache = false, .plugins = plugins}, Tune::none);
}

}  // namespace isobit::engine
