#include "engine/assemble.hpp"

#include <malloc.h>

#include <algorithm>
#include <exception>
#include <set>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "engine/cache.hpp"
#include "engine/packer.hpp"
#include "engine/state.hpp"
#include "engine/state_tensor.hpp"
#include "ir/variants.hpp"
#include "schedule/memory.hpp"
#include "schedule/schedule.hpp"

namespace isobit::engine {
namespace {

std::vector<TensorInfo> describe_ports(const std::vector<schedule::PortPlan>& ports) {
  std::vector<TensorInfo> infos;
  for (const schedule::PortPlan& port : ports) {
    if (is_quantised(port.dtype))
      fail("'{}' is {}, which no input or output can be. Dequantise it in the model.", port.name, name_of(port.dtype));
    TensorInfo& info = infos.emplace_back(TensorInfo{port.name, port.dtype, {}});
    for (const Expr& size : port.shape) info.shape.push_back(size.constant().value_or(-1));
  }
  return infos;
}

schedule::Plan interface_of(const ir::Graph& graph) {
  schedule::Plan interface;
  interface.symbols = graph.symbols;
  for (const ir::Port& port : ir::visible_inputs(graph))
    interface.inputs.push_back({port.name, graph[port.id].dtype, graph[port.id].shape, -1});
  for (const ir::Port& port : graph.outputs)
    interface.outputs.push_back({port.name, graph[port.id].dtype, graph[port.id].shape, -1});
  return interface;
}

void set_state_apart(Engine::State& state) {
  for (std::size_t i = 0; i < state.inputs.size(); ++i) {
    const bool is_state = std::ranges::count(state.state_pairs, i, &schedule::StatePair::input) != 0;
    (is_state ? state.states : state.free_inputs).push_back(state.inputs[i]);
  }
  for (std::size_t i = 0; i < state.outputs.size(); ++i) {
    if (std::ranges::count(state.state_pairs, i, &schedule::StatePair::output) == 0)
      state.free_outputs.push_back(state.outputs[i]);
  }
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

/// Throws unless `given` holds each plugin that the module calls, in the version that it was built with.
std::vector<PluginInfo> needed_plugins(const Module& module, const Plugins& given) {
  std::set<std::pair<std::string, std::string>> called;
  for (const ir::Graph* graph : ir::graphs_of(module)) {
    for (const auto& call : ir::plugin_calls(*graph)) called.emplace(call->name, call->version);
  }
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
  const bool arithmetic_matters = module.settings.arithmetic != kIeee && uses_tensor_cores(module);
  const auto hash_of = [&](const ir::Graph* graph) {
    std::string text = canonical::structural_hash(*graph, module.own_outputs).hex();
    for (const auto& [nonnegative, message] : graph->requirements) {
      if (message == ir::kGuard) text += to_string(nonnegative);
    }
    return text;
  };
  return hash_text(format("{} {} {}", module.settings.numerics_version,
                          arithmetic_matters ? module.settings.arithmetic : kIeee,
                          join(ir::graphs_of(module), " ", hash_of)))
      .hex();
}

struct Scheduled {
  std::shared_ptr<schedule::Plan> plan;
  std::size_t profile, variant;
};

using Plans = std::vector<Scheduled>;

/// Makes a plan for each variant and profile, with their weights in common. Sets the state's ports, and moves the
/// graphs' weights into `state.weights`. That keeps only their packed form where it can.
class Scheduler {
 public:
  Scheduler(Engine::State& state, const Processor& processor, const Host& host, const Observer& observer)
      : state_(state),
        module_(state.module),
        host_(host),
        observer_(observer),
        traits_(processor.target ? cuda::kTraits : cpu::traits_of(host.isa())),
        packer_(host.evaluator(), *state.backend,
                processor.device ? std::optional(processor.device->ordinal()) : std::nullopt, state.weights,
                module_.profiles.size() > 1 || !module_.variants.empty()) {}

  Plans run() && {
    std::exception_ptr refusal;
    const std::vector<ir::Graph*> graphs = ir::graphs_of(module_);
    for (std::size_t variant = 0; variant < graphs.size(); ++variant) {
      Packer::share(*graphs[variant]);
      std::optional<ir::Graph> narrowed;
      try {
        narrowed = narrow_to_profiles(*graphs[variant], module_.profiles);
      } catch (const Error&) {
        if (!refusal) refusal = std::current_exception();
      }
      state_.weights.take_from(*graphs[variant]);
      if (narrowed) add_plans(with_arithmetic(std::move(*narrowed)), variant);
    }
    if (plans_.empty()) std::rethrow_exception(refusal);
    return std::move(plans_);
  }

 private:
  [[nodiscard]] ir::Graph with_arithmetic(ir::Graph graph) const {
    const auto narrowed = [&](ir::Graph g) { return canonical::fold_constants(std::move(g), host_.evaluator()); };
    const auto arithmetic = [&](ir::Graph g) {
      if (canonical::has_open_heads(g)) {
        tell(observer_, Severity::note,
             "The size of an attention's heads is open, so each run chooses a kernel for it and stores the whole mask. "
             "Fix that size in shapes to make it fast.");
      }
      return canonical::apply_arithmetic(std::move(g),
                                         {architecture_of(module_.settings.arithmetic), traits_.float32_attention,
                                          traits_.tensor_cores ? ir::kBytesPerLoad : 1},
                                         ir::numerics_of(module_.settings.numerics_version));
    };
    return ir::run_passes(std::move(graph), {{"narrow", narrowed}, {"arithmetic", arithmetic}}, host_.dump());
  }

  void add_ports(const schedule::Plan& interface) {
    const std::vector<TensorInfo> outputs = describe_ports(interface.outputs);
    if (plans_.empty()) {
      state_.interface = interface;
      state_.inputs = describe_ports(interface.inputs);
      state_.outputs = outputs;
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      Ints& shape = state_.outputs[i].shape;
      for (std::size_t axis = 0; shape.size() == outputs[i].shape.size() && axis < shape.size(); ++axis) {
        if (shape[axis] != outputs[i].shape[axis]) shape[axis] = -1;
      }
    }
  }

  void add_plans(ir::Graph graph, std::size_t variant) {
    add_ports(interface_of(graph));
    const canonical::Evaluator pack = [this](const ir::Graph& packing) { return packer_.pack(packing, false); };
    const canonical::Evaluator place = [this](const ir::Graph& packing) { return packer_.pack(packing, true); };
    std::map<std::size_t, ir::Graph> by_profile;
    for (std::size_t i = 0; module_.profiles.size() > 1 && i < module_.profiles.size(); ++i) {
      try {
        by_profile[i] = canonical::fold_constants(narrow_to_profiles(graph, {module_.profiles[i]}), pack);
      } catch (const Error&) {
        // A profile that the model refuses keeps the graph of them all, so that only a run at such a shape fails.
        if (guards_may_hold(graph, module_.profiles[i])) by_profile[i] = graph;
      }
    }
    if (module_.profiles.size() <= 1 || (by_profile.empty() && plans_.empty())) by_profile[0] = std::move(graph);
    graph = {};
    for (auto& [profile, each] : by_profile) {
      schedule::Plan plan =
          schedule::make_plan(std::move(each), {traits_, module_.seed, pack, state_.state_pairs, place}, host_.dump());
      packer_.place_rest(plan);
      plans_.push_back({std::make_shared<schedule::Plan>(std::move(plan)), profile, variant});
    }
  }

  Engine::State& state_;
  Module& module_;
  const Host& host_;
  const Observer& observer_;
  schedule::Traits traits_;
  Packer packer_;
  Plans plans_;
};

std::size_t weight_bytes(const Plans& plans) {
  std::set<std::pair<const void*, std::size_t>> counted;
  std::size_t bytes = 0;
  std::vector<std::shared_ptr<const schedule::Plan>> pending;
  for (const Scheduled& each : plans) pending.push_back(each.plan);
  while (!pending.empty()) {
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

/// A build frees copies of its weights, which glibc would keep for the process.
void return_freed_memory([[maybe_unused]] std::size_t weight_bytes) {
#ifdef __GLIBC__
  if (weight_bytes >= 16 << 20) malloc_trim(0);
#endif
}

}  // namespace

Engine assemble(Module module, const Processor& processor, const Host& host, const LoadOptions& options, Tune tune) {
  const Observer& observer = options.observer;
  Cache cache(cache_folder(options.cache, options.use_cache), std::move(module.artifacts));
  auto state = std::make_shared<Engine::State>(Engine::State{.module = std::move(module), .opened_with = options});
  state->opened_with.observer = {};
  const Module& kept = state->module;
  state->plugins = needed_plugins(kept, options.plugins);
  state->fingerprint = fingerprint_of(kept);
  for (const ir::Graph* graph : ir::graphs_of(kept)) state->state_pairs = find_state(*graph, kept.settings.state);
  state->target = processor.name();
  state->obstacle_note = processor.obstacle_note();

  if (processor.target) {
    state->backend = cuda::create_backend({*processor.target, processor.device, tune, kept.seed, !options.strict,
                                           options.nvrtc, &cache, host.pool().get(), &observer, &host.dump()});
  } else {
    state->backend = cpu::create_backend(host.isa(), host.pool(), kept.seed);
  }

  if (observer.progress) observer.progress("scheduling", 0, 1);
  const Plans plans = Scheduler(*state, processor, host, observer).run();
  set_state_apart(*state);
  std::vector<TypicalSizes> typical;
  for (const Scheduled& each : plans) {
    const Profile profile = kept.profiles.empty() ? Profile() : kept.profiles[each.profile];
    check_workspace(*each.plan, profile, kept.workspace);
    typical.push_back(typical_sizes(*each.plan, profile));
  }
  if (observer.progress) observer.progress("scheduling", 1, 1);
  state->weight_bytes = weight_bytes(plans);

  if (processor.target && std::ranges::any_of(typical, &TypicalSizes::guessed)) {
    tell(observer, Severity::note,
         "Some inputs have no shape profile, so kernels are chosen for one sample of a guessed size. Pass shapes to "
         "tune for yours.");
  }
  Uploads uploads;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    state->plans.push_back({typical[i],
                            CompiledPlan(plans[i].plan, *state->backend, typical[i].valid ? typical[i].symbols : Ints{},
                                         options.plugins, &uploads),
                            plans[i].profile, plans[i].variant});
  }
  if (processor.target) {
    for (const Scheduled& each : plans) drop_host_constants(*each.plan);
  }
  state->weights.own();
  return_freed_memory(state->weight_bytes);
  const auto is_rewritten = [&](schedule::StatePair pair) { return !state->updates_in_place(pair); };
  if (const auto pair = std::ranges::find_if(state->state_pairs, is_rewritten); pair != state->state_pairs.end()) {
    tell(observer, Severity::note,
         format("Each run writes all of the state '{}' again. If it is a cache, give it a fixed size and the type that "
                "is computed in, change it by a scatter, and read only its new value.",
                state->inputs[pair->input].name));
  }
  state->module.artifacts = cache.finish(observer);
  return Engine(std::move(state));
}

bool uses_tensor_cores(const Module& module) {
  return std::ranges::any_of(ir::graphs_of(module),
                             [](const ir::Graph* graph) { return canonical::uses_tensor_cores(*graph); });
}

bool has_float8_products(const Module& module) {
  return std::ranges::any_of(ir::graphs_of(module),
                             [](const ir::Graph* graph) { return canonical::has_float8_products(*graph); });
}

Engine assemble_on_cpu(ir::Graph graph, std::string_view arithmetic, const Host& host, const Plugins& plugins) {
  return assemble({.graph = std::move(graph), .settings = {.arithmetic = std::string(arithmetic)}}, {}, host,
                  {.use_cache = false, .plugins = plugins}, Tune::none);
}

}  // namespace isobit::engine
