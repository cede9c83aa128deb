#include "engine/build.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "engine/assemble.hpp"
#include "engine/calibrate.hpp"

namespace isobit {
namespace engine {
namespace {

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

LoadOptions load_options(const BuildOptions& options) {
  return {.cache = options.cache,
          .use_cache = options.use_cache,
          .device = options.device,
          .threads = options.threads,
          .nvrtc = options.nvrtc,
          .plugins = options.plugins,
          .observer = options.observer};
}

}  // namespace

Engine build(const Reader& read, const BuildOptions& options) {
  if (!options.calibrate.empty() && options.precision == Precision::model)
    fail(R"(calibrate has no effect with precision="model". Pass precision="fp16", or leave calibrate out.)");
  const Processor processor =
      find_processor(options.target == "auto" && !options.emulate.empty() ? "cpu" : options.target, options.device);
  Module module{.graph = {},
                .precision = options.precision,
                .arithmetic = choose_arithmetic(options, processor),
                .profiles = options.shapes,
                .seed = options.schedule_seed,
                .workspace = options.workspace};
  const Host host(options.threads);
  const Observer& observer = options.observer;
  if (observer.progress) observer.progress("reading the model", 0, 1);
  ir::Model model =
      read({{}, options.outputs, options.all_outputs, options.keep_fp32, options.plugins, input_ranks(options.shapes)});
  for (const std::string& note : model.notes) tell(observer, Severity::note, note);
  module.own_outputs = model.own_outputs;
  std::string note;
  module.graph = options.calibrate.empty()
                     ? canonical::canonicalise(std::move(model.graph), options.precision, host.evaluator())
                     : canonicalise_with_samples(std::move(model.graph), host, options, note);
  if (!note.empty()) tell(observer, Severity::note, note);
  if (observer.progress) observer.progress("reading the model", 1, 1);
  if (processor.target && options.precision == Precision::model && has_float32_products(module.graph)) {
    tell(observer, Severity::note,
         R"(Float32 products do not use tensor cores. precision="fp16" is several times faster.)");
  }
  return assemble(std::move(module), processor, host, load_options(options), options.tune);
}

}  // namespace engine

Engine build(const std::filesystem::path& model, const BuildOptions& options) {
  return engine::build(engine::reader_of_file(model), options);
}
Engine build(std::span<const std::byte> model, const BuildOptions& options) {
  return engine::build(engine::reader_of_bytes({reinterpret_cast<const char*>(model.data()), model.size()}), options);
}

}  // namespace isobit
