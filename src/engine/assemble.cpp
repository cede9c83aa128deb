#include "engine/assemble.hpp"

#include <algorithm>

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

void check_workspace(const schedule::Plan& plan, const Module& module) {
  if (module.workspace == 0 || std::ranges::any_of(plan.kernels, &schedule::Kernel::is_host_step)) return;
  std::vector<Profile> largest = module.profiles.empty() ? std::vector<Profile>(1) : module.profiles;
  for (Profile& profile : largest) {
    for (auto& [name, range] : profile) range.opt = range.max;
    const TypicalSizes sizes = typical_sizes(plan, {profile});
    if (sizes.guessed || !sizes.valid) continue;
    const std::int64_t bytes =
        schedule::plan_memory(plan, 0, static_cast<int>(plan.kernels.size()), sizes.symbols).bytes;
    if (static_cast<std::size_t>(bytes) > module.workspace) {
      fail(
          "the model needs {} bytes for inner tensors, and workspace is {}. Raise workspace, or lower the largest "
          "shape.",
          bytes, module.workspace);
    }
  }
}

}  // namespace

Engine assemble(Module module, const Processor& processor, const Host& host, const LoadOptions& options, Tune tune) {
  const Observer& observer = options.observer;
  if (observer.progress) observer.progress("scheduling", 0, 1);
  const bool tensor_cores = module.arithmetic != kIeee;
  ir::Graph graph = narrow_to_profiles(module.graph, module.profiles);
  graph = canonical::fold_constants(std::move(graph), host.evaluator());
  graph = canonical::apply_arithmetic(std::move(graph), tensor_cores);
  const schedule::Traits traits = processor.target ? cuda::kTraits : cpu::traits_of(host.isa());
  auto plan = std::make_shared<const schedule::Plan>(
      schedule::make_plan(std::move(graph), {traits, module.seed, host.evaluator()}));
  check_workspace(*plan, module);
  if (observer.progress) observer.progress("scheduling", 1, 1);

  Cache cache(Cache::folder_for(options.cache, options.use_cache), std::move(module.artifacts));
  auto state = std::make_shared<Engine::State>(Engine::State{.module = std::move(module)});
  const Module& kept = state->module;
  const bool arithmetic_matters = tensor_cores && canonical::uses_tensor_cores(kept.graph);
  state->fingerprint =
      hash_text(format("{} {} {}", canonical::kNumericsVersion, arithmetic_matters ? kept.arithmetic : kIeee,
                       canonical::structural_hash(kept.graph, kept.own_outputs).hex()))
          .hex();
  state->target = processor.name();
  state->inputs = describe_ports(plan->inputs);
  state->outputs = describe_ports(plan->outputs);
  state->typical = typical_sizes(*plan, kept.profiles);
  if (processor.target) {
    if (state->typical.guessed)
      tell(observer, Severity::note,
           "Some inputs have no shape profile, so kernels are chosen for one sample of a guessed size. Pass shapes to "
           "tune for yours.");
    state->backend = cuda::create_backend({*processor.target, processor.device, tune, kept.seed, !options.strict,
                                           options.nvrtc, &cache, host.pool().get(), &observer});
  } else {
    state->backend = cpu::create_backend(host.isa(), host.pool(), kept.seed);
  }
  state->compiled = std::make_unique<CompiledPlan>(std::move(plan), *state->backend,
                                                   state->typical.valid ? state->typical.symbols : Ints{});
  state->module.artifacts = cache.finish(observer);
  return Engine(std::move(state));
}

Engine assemble_on_cpu(ir::Graph graph, std::string_view arithmetic, const Host& host, const Plugins& plugins) {
  return assemble({.graph = std::move(graph), .arithmetic = std::string(arithmetic)}, {}, host,
                  {.use_cache = false, .plugins = plugins}, Tune::none);
}

}  // namespace isobit::engine
