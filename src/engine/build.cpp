#include "engine/build.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "engine/assemble.hpp"
#include "engine/calibrate.hpp"
#include "engine/graph_cache.hpp"
#include "engine/profiles.hpp"
#include "ir/tensor_cores.hpp"
#include "ir/variants.hpp"
#include "ir/weight_blocks.hpp"

namespace isobit {
namespace engine {
namespace {

void expect_to_follow(const Processor& processor, const std::string& arithmetic, bool with_float8) {
  if (!processor.can_follow(arithmetic, with_float8))
    fail(R"(the target {} cannot follow arithmetic="{}". Pass "ieee", or leave it out.{})", processor.name(),
         arithmetic, processor.obstacle_note());
}

std::string choose_arithmetic(const BuildOptions& options, const Processor& processor) {
  if (!options.emulate.empty() && (!is_modelled(options.emulate) || processor.target)) {
    fail(R"(emulate="{}" is not possible with target="{}". Only sm_{} can be emulated, and only with target="cpu".)",
         options.emulate, options.target, join(ir::kModelledArchitectures, ", sm_"));
  }
  if (!options.emulate.empty() && !options.arithmetic.empty() && options.arithmetic != options.emulate) {
    fail(R"(emulate="{}" contradicts arithmetic="{}". Pass only one of them.)", options.emulate, options.arithmetic);
  }
  std::string arithmetic = !options.arithmetic.empty() ? options.arithmetic
                           : !options.emulate.empty()  ? options.emulate
                                                       : processor.own_arithmetic();
  expect_to_follow(processor, arithmetic, false);
  return arithmetic;
}

bool has_float32_products(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const ir::Node& node) {
    return ir::multiplies(node.op) && graph[node.inputs[0]].dtype == DType::f32;
  });
}

bool has_quantised_products(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const ir::Node& node) {
    return ir::has_weight_blocks(node) || (ir::multiplies(node.op) && is_quantised(graph[node.inputs[0]].dtype));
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

void canonicalise(ir::Model& model, const Host& host, const BuildOptions& options) {
  for (ir::Graph* graph : ir::graphs_of(model)) {
    BuildOptions own = options;
    std::erase_if(own.calibrate, [&](const Sample& sample) { return !ir::guards_hold(*graph, sample); });
    if (own.calibrate.empty() && !options.calibrate.empty()) {
      model.notes.emplace_back(
          "The model has a variant for sizes that no sample has, and that one is not calibrated. Add a sample for each "
          "rank that its tensors can have, or rule such sizes out in shapes.");
    }
    const canonical::Types types{options.precision, options.quantize,
                                 [&](std::string note) { model.notes.push_back(std::move(note)); }};
    *graph = own.calibrate.empty()
                 ? canonical::canonicalise(std::move(*graph), types, host.evaluator(), nullptr, host.dump())
                 : canonicalise_with_samples(std::move(*graph), types, host, own);
  }
}

ir::Model read_model(const Source& source, const BuildOptions& options) {
  ir::Model model = source.read({.outputs = options.outputs,
                                 .all_outputs = options.all_outputs,
                                 .keep_fp32 = options.keep_fp32,
                                 .plugins = options.plugins,
                                 .profiles = input_ranges(options.shapes),
                                 .check_indices = options.check_indices,
                                 .overridable = options.overridable,
                                 .takes_seeds = true,
                                 .narrows_floats = canonical::narrows_floats(options.precision)});
  for (const std::string& name : options.overridable) {
    if (std::ranges::count(model.graph.inputs, name, &ir::Port::name) == 0)
      fail("overridable names '{}', which is no initializer of an ONNX model's main graph. Check the spelling.", name);
  }
  return model;
}

/// The model with its canonical graph, from the cache if it is there.
ir::Model canonical_model(const Source& source, const Host& host, const BuildOptions& options) {
  const GraphCache cache(options, host);
  const auto reused = [&](ir::Model model) {
    tell(options.observer, Severity::detail, "The engine is in the cache.");
    return model;
  };
  // A plugin may replace an operator, and what it says about its outputs shows only in the graph.
  const bool hashes_bytes = cache.is_enabled() && source.hash && options.plugins.empty();
  const Hash bytes = hashes_bytes ? source.hash(*host.pool()) : Hash();
  if (hashes_bytes) {
    // Profiles that the stored graph refuses may make the reader give it other inputs.
    std::optional<ir::Model> found = cache.find(cache.key_of(bytes));
    if (found && declares(found->graph, options.shapes)) return reused(std::move(*found));
  }
  ir::Model model = read_model(source, options);
  Hash key;
  // The file may have been replaced since it was hashed.
  if (hashes_bytes && model.self_contained && source.hash(*host.pool()) == bytes) {
    key = cache.key_of(bytes);
  } else if (cache.is_enabled()) {
    key = cache.key_of(model);
    if (std::optional<ir::Model> found = cache.find(key)) return reused(std::move(*found));
  }
  canonicalise(model, host, options);
  cache.store(key, model);
  return model;
}

}  // namespace

Engine build(const Reader& read, const BuildOptions& options) { return build(Source{read}, options); }

Engine build(const Source& source, const BuildOptions& options) {
  if (!options.calibrate.empty() && !canonical::narrows_floats(options.precision) && options.quantize == Quantize::none)
    fail(R"(calibrate has no effect with precision="{}". Pass precision="fp16" or quantize, or leave calibrate out.)",
         options.precision == Precision::model ? "model" : "tf32");
  const Processor processor =
      find_processor(options.target == "auto" && !options.emulate.empty() ? "cpu" : options.target, options.device);
  Module module{.graph = {},
                .settings = settings_of(options),
                .profiles = options.shapes,
                .seed = options.schedule_seed,
                .workspace = options.workspace,
                .artifacts = source.artifacts};
  module.settings.arithmetic = choose_arithmetic(options, processor);
  const Host host(options.threads);
  const Observer& observer = options.observer;
  warn_of_cpu(processor, observer);
  if (observer.progress) observer.progress("reading the model", 0, 1);
  ir::Model model = canonical_model(source, host, options);
  for (const std::string& note : model.notes) tell(observer, Severity::note, note);
  module.own_outputs = model.own_outputs;
  module.graph = std::move(model.graph);
  module.variants = std::move(model.variants);
  if (observer.progress) observer.progress("reading the model", 1, 1);
  if (options.quantize != Quantize::none && !has_quantised_products(module.graph)) {
    tell(observer, Severity::warning,
         format("quantize has no effect, since no {} outside branches, loops and keep_fp32 has weights that suit it. "
                "docs/quantisation.md says which do.",
                options.quantize == Quantize::int8 ? "matmul or convolution" : "matmul"));
  }
  expect_to_follow(processor, module.settings.arithmetic, has_float8_products(module));
  if (!processor.deviation.empty() && module.settings.arithmetic != kIeee && uses_tensor_cores(module)) {
    tell(observer, Severity::warning,
         format(R"(The engine has the arithmetic "{}", which no CPU replays. arithmetic="ieee" avoids that.{})",
                module.settings.arithmetic, processor.obstacle_note()));
  }
  if (processor.target && options.precision == Precision::model && has_float32_products(module.graph)) {
    tell(observer, Severity::note,
         R"(Float32 products do not use tensor cores. precision="fp16" or "tf32" is several times faster.)");
  }
  return assemble(std::move(module), processor, host, load_options(options), options.tune);
}

}  // namespace engine

Engine build(const std::filesystem::path& model, const BuildOptions& options) {
  const auto hash = [&](ThreadPool& pool) {
    const MappedFile file(model);
    return engine::content_hash(file.bytes(), pool, file.forgetter());
  };
  return engine::build(engine::Source{engine::reader_of_file(model), hash}, options);
}

Engine build(std::span<const std::byte> model, const BuildOptions& options) {
  const std::string_view bytes(reinterpret_cast<const char*>(model.data()), model.size());
  const auto hash = [&](ThreadPool& pool) { return engine::content_hash(bytes, pool); };
  return engine::build(engine::Source{engine::reader_of_bytes(bytes), hash}, options);
}

}  // namespace isobit
