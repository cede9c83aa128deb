// The way from a model, or from an engine file, to an engine.
#include <algorithm>

#include "base/file.hpp"
#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "engine/cache.hpp"
#include "engine/state.hpp"
#include "onnx/reader.hpp"
#include "schedule/memory.hpp"
#include "schedule/schedule.hpp"

namespace isobit {
namespace {

constexpr std::string_view kIeee = "ieee";
constexpr std::string_view kEmulated = "sm_90";

void tell(const Observer& observer, Severity severity, std::string_view text) {
  if (observer.message) observer.message(severity, text);
}

/// The processor that an engine is for. Neither member is set for the CPU.
struct Processor {
  std::optional<cuda::Target> target;
  std::shared_ptr<const cuda::Device> device;

  [[nodiscard]] std::string name() const { return target ? target->name() : "cpu"; }
  [[nodiscard]] std::string own_arithmetic() const {
    return target && target->has_tensor_cores() ? name() : std::string(kIeee);
  }
  [[nodiscard]] bool can_follow(std::string_view arithmetic) const {
    return arithmetic == kIeee || arithmetic == (target ? own_arithmetic() : kEmulated);
  }
};

Processor find_processor(const std::string& target, int ordinal) {
  if (target == "cpu" || (target == "auto" && ordinal == 0 && !gpu_architecture(ordinal))) return {};
  if (target != "auto" && target != "cuda") {
    const cuda::Target named = cuda::target_named(target);
    if (gpu_architecture(ordinal) != named.name()) return {named, nullptr};
  }
  const auto device = std::make_shared<const cuda::Device>(ordinal);
  return {device->target(), device};
}

/// The threads and the CPU code of one build or load. Constants are computed by the CPU back end.
class Host {
 public:
  explicit Host(int threads) : isa_(cpu::select_isa()), pool_(std::make_shared<ThreadPool>(threads)) {}

  [[nodiscard]] const cpu::Isa& isa() const { return isa_; }
  [[nodiscard]] const std::shared_ptr<ThreadPool>& pool() const { return pool_; }

  [[nodiscard]] canonical::Evaluator evaluator() const {
    return [this](const ir::Graph& graph) {
      const std::unique_ptr<schedule::Backend> backend = cpu::create_backend(isa_, pool_, std::nullopt);
      auto plan = std::make_shared<const schedule::Plan>(
          schedule::make_plan(canonical::apply_arithmetic(graph, false), {cpu::traits_of(isa_)}));
      const engine::CompiledPlan compiled(std::move(plan), *backend, {});
      return engine::Runner(compiled, *backend).call({}, nullptr);
    };
  }

 private:
  const cpu::Isa& isa_;
  std::shared_ptr<ThreadPool> pool_;
  IeeeMode mode_;
};

std::vector<TensorInfo> describe_ports(const std::vector<schedule::PortPlan>& ports) {
  std::vector<TensorInfo> infos;
  for (const schedule::PortPlan& port : ports) {
    TensorInfo& info = infos.emplace_back(TensorInfo{port.name, port.dtype, {}});
    for (const Expr& size : port.shape) info.shape.push_back(size.constant().value_or(-1));
  }
  return infos;
}

void check_workspace(const schedule::Plan& plan, const engine::Module& module) {
  if (module.workspace == 0 || std::ranges::any_of(plan.kernels, &schedule::Kernel::is_host_step)) return;
  std::vector<Profile> largest = module.profiles.empty() ? std::vector<Profile>(1) : module.profiles;
  for (Profile& profile : largest) {
    for (auto& [name, range] : profile) range.opt = range.max;
    const engine::TypicalSizes sizes = engine::typical_sizes(plan, {profile});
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

/// Scheduling and compiling, which change no bit.
template <class Options>
Engine assemble(engine::Module module, const Processor& processor, const Host& host, const Options& options, Tune tune,
                bool may_compile) {
  const Observer& observer = options.observer;
  if (observer.progress) observer.progress("scheduling", 0, 1);
  const bool tensor_cores = module.arithmetic != kIeee;
  ir::Graph graph = engine::narrow_to_profiles(module.graph, module.profiles);
  graph = canonical::fold_constants(std::move(graph), host.evaluator());
  graph = canonical::apply_arithmetic(std::move(graph), tensor_cores);
  const schedule::Traits traits = processor.target ? cuda::kTraits : cpu::traits_of(host.isa());
  auto plan = std::make_shared<const schedule::Plan>(
      schedule::make_plan(std::move(graph), {traits, module.seed, host.evaluator()}));
  check_workspace(*plan, module);
  if (observer.progress) observer.progress("scheduling", 1, 1);

  engine::Cache cache(engine::Cache::folder_for(options.cache, options.use_cache), std::move(module.artifacts));
  auto state = std::make_shared<Engine::State>(Engine::State{.module = std::move(module)});
  const engine::Module& kept = state->module;
  const bool arithmetic_matters = tensor_cores && canonical::uses_tensor_cores(kept.graph);
  state->fingerprint =
      hash_text(format("{} {} {}", canonical::kNumericsVersion, arithmetic_matters ? kept.arithmetic : kIeee,
                       canonical::structural_hash(kept.graph, kept.own_outputs).hex()))
          .hex();
  state->target = processor.name();
  state->inputs = describe_ports(plan->inputs);
  state->outputs = describe_ports(plan->outputs);
  state->typical = engine::typical_sizes(*plan, kept.profiles);
  if (processor.target) {
    if (state->typical.guessed)
      tell(observer, Severity::note,
           "Some inputs have no shape profile, so kernels are chosen for one sample of a guessed size. Pass shapes to "
           "tune for yours.");
    state->backend = cuda::create_backend({*processor.target, processor.device, tune, kept.seed, may_compile,
                                           options.nvrtc, &cache, host.pool().get(), &observer});
  } else {
    state->backend = cpu::create_backend(host.isa(), host.pool(), kept.seed);
  }
  state->compiled = std::make_unique<engine::CompiledPlan>(std::move(plan), *state->backend,
                                                           state->typical.valid ? state->typical.symbols : Ints{});
  state->module.artifacts = cache.finish(observer);
  return Engine(std::move(state));
}

std::string choose_arithmetic(const BuildOptions& options, const Processor& processor) {
  if (!options.emulate.empty() && (options.emulate != kEmulated || processor.target)) {
    fail(R"(emulate="{}" is not possible with target="{}". Only "{}" can be emulated, and only with target="cpu".)",
         options.emulate, options.target, kEmulated);
  }
  if (!options.emulate.empty() && !options.arithmetic.empty() && options.arithmetic != options.emulate) {
    fail(R"(emulate="{}" contradicts arithmetic="{}". Pass only one of them.)", options.emulate, options.arithmetic);
  }
  std::string arithmetic = !options.arithmetic.empty() ? options.arithmetic
                           : !options.emulate.empty()  ? options.emulate
                                                       : processor.own_arithmetic();
  if (!processor.can_follow(arithmetic))
    fail(R"(the target {} cannot follow arithmetic="{}". Pass "ieee", or leave it out.)", processor.name(), arithmetic);
  return arithmetic;
}

bool has_float32_products(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const ir::Node& node) {
    return node.op >= ir::Op::matmul && node.op <= ir::Op::attention && graph[node.inputs[0]].dtype == DType::f32;
  });
}

Tensor run_sample(const Engine& engine, Context& context, const Sample& sample) {
  context.unbind();
  for (const auto& [name, tensor] : sample) {
    if (std::ranges::count(engine.inputs(), name, &TensorInfo::name) == 0) {
      fail("'{}' is not an input. Use the model's inputs: {}.", name,
           join(engine.inputs(), ", ", [](const TensorInfo& input) { return input.name; }));
    }
    if (tensor.memory != Memory::host) fail("input '{}' is on a GPU. Move it to the host.", name);
    context.bind(name, tensor);
  }
  context.enqueue();
  return context.output(engine.outputs()[0].name);
}

/// On the CPU, whose float32 results are those of every target.
std::vector<Tensor> run_samples(ir::Graph graph, const Host& host, const BuildOptions& options) {
  const Engine engine = assemble({.graph = std::move(graph), .arithmetic = std::string(kIeee)}, {}, host,
                                 LoadOptions{.use_cache = false}, Tune::none, true);
  Context context = engine.create_context();
  std::vector<Tensor> results;
  const auto total = static_cast<int>(options.calibrate.size());
  for (int done = 0; done < total; ++done) {
    if (options.observer.progress) options.observer.progress("calibrating", done, total);
    try {
      results.push_back(run_sample(engine, context, options.calibrate[done]));
    } catch (const Error& error) {
      fail("calibrate, sample {}: {}", done, error.what());
    }
  }
  if (options.observer.progress) options.observer.progress("calibrating", total, total);
  return results;
}

ir::Graph canonicalise_with_samples(ir::Graph graph, const Host& host, const BuildOptions& options) {
  std::map<std::string, float> kept;
  const canonical::Calibration calibration{
      .run = [&](ir::Graph measuring) { return run_samples(std::move(measuring), host, options); },
      .on_kept =
          [&](const ir::Origin& origin, float peak) {
            float& largest = kept[format("'{}' ({})", origin.name, origin.type)];
            largest = std::max(largest, peak);
          }};
  graph = canonical::canonicalise(std::move(graph), options.precision, host.evaluator(), &calibration);
  const std::string nodes =
      join(kept, ", ", [](const auto& node) { return format("{} reaches {:.3g}", node.first, node.second); });
  tell(options.observer, Severity::note,
       kept.empty() ? "Calibration keeps no more nodes in float32."
                    : format("Calibration keeps in float32: {}.", nodes));
  return graph;
}

Engine build_from(std::string_view bytes, const std::filesystem::path& path, const BuildOptions& options) {
  if (!options.calibrate.empty() && options.precision == Precision::model)
    fail(R"(calibrate has no effect with precision="model". Pass precision="fp16", or leave calibrate out.)");
  const Processor processor =
      find_processor(options.target == "auto" && !options.emulate.empty() ? "cpu" : options.target, options.device);
  engine::Module module{.graph = {},
                        .precision = options.precision,
                        .arithmetic = choose_arithmetic(options, processor),
                        .profiles = options.shapes,
                        .seed = options.schedule_seed,
                        .workspace = options.workspace};
  const Host host(options.threads);
  const Observer& observer = options.observer;
  if (observer.progress) observer.progress("reading the model", 0, 1);
  onnx::Model model;
  try {
    model = onnx::read(bytes, {path.empty() ? path : std::filesystem::absolute(path).parent_path(), options.outputs,
                               options.all_outputs, options.keep_fp32});
  } catch (const Error& error) {
    if (path.empty()) throw;
    fail("'{}': {}", path.string(), error.what());
  }
  for (const std::string& note : model.notes) tell(observer, Severity::note, note);
  module.own_outputs = model.own_outputs;
  module.graph = options.calibrate.empty()
                     ? canonical::canonicalise(std::move(model.graph), options.precision, host.evaluator())
                     : canonicalise_with_samples(std::move(model.graph), host, options);
  if (observer.progress) observer.progress("reading the model", 1, 1);
  if (processor.target && options.precision == Precision::model && has_float32_products(module.graph)) {
    tell(observer, Severity::note,
         R"(Float32 products do not use tensor cores. precision="fp16" is several times faster.)");
  }
  return assemble(std::move(module), processor, host, options, options.tune, true);
}

Engine load_from(std::string_view bytes, std::string_view name, const LoadOptions& options) {
  const Host host(options.threads);
  engine::Module module = engine::decode(bytes, name);
  const Processor processor = find_processor(options.target, options.device);
  if (!options.arithmetic.empty()) module.arithmetic = options.arithmetic;
  const bool matters = !options.arithmetic.empty() || canonical::uses_tensor_cores(module.graph);
  if (!matters) module.arithmetic = processor.own_arithmetic();
  if (!processor.can_follow(module.arithmetic)) {
    fail(
        R"({} is to follow the arithmetic "{}", which the target {} cannot. Pass arithmetic="{}" to accept other bits.)",
        name, module.arithmetic, processor.name(), processor.own_arithmetic());
  }
  if (!processor.target && module.arithmetic == kEmulated && options.arithmetic.empty()) {
    tell(
        options.observer, Severity::warning,
        format(
            R"({} keeps its bits by emulating {} on the CPU, which is slow. arithmetic="ieee" is faster and gives other bits.)",
            name, kEmulated));
  }
  return assemble(std::move(module), processor, host, options, Tune::fast, !options.strict);
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace

Engine build(const std::filesystem::path& model, const BuildOptions& options) {
  return build_from(MappedFile(model).bytes(), model, options);
}
Engine build(std::span<const std::byte> model, const BuildOptions& options) {
  return build_from(as_text(model), {}, options);
}

Engine load(const std::filesystem::path& engine, const LoadOptions& options) {
  return load_from(MappedFile(engine).bytes(), format("'{}'", engine.string()), options);
}
Engine load(std::span<const std::byte> engine, const LoadOptions& options) {
  return load_from(as_text(engine), "the engine", options);
}

std::optional<std::string> gpu_architecture(int device) {
  try {
    return cuda::architecture_of(device);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace isobit
