// An engine with new weights.
#include "base/text.hpp"
#include "engine/build.hpp"
#include "engine/state.hpp"
#include "ir/variants.hpp"

namespace isobit {
namespace engine {
namespace {

std::string signature(const ir::Graph& graph, std::size_t own_outputs) {
  const auto input = [&](const ir::Port& port) {
    const auto size = [](const Expr& expr) { return expr.constant() ? to_string(expr) : "?"; };
    return format("'{}' {}[{}]", port.name, name_of(graph[port.id].dtype), join(graph[port.id].shape, ", ", size));
  };
  const auto output = [&](const ir::Port& port) { return format("'{}' {}", port.name, name_of(graph[port.id].dtype)); };
  return format("({}) -> ({})", join(ir::visible_inputs(graph), ", ", input),
                join(std::span(graph.outputs).first(own_outputs), ", ", output));
}

BuildOptions options_of(const Engine::State& state, const RefitOptions& given) {
  const Module& module = state.module;
  if (module.settings.calibrated == given.calibrate.empty()) {
    throw Error(module.settings.calibrated
                    ? "the engine was calibrated, and other weights may need other scales, or other tensors in "
                      "float32. Pass calibrate."
                    : "the engine was built without calibrate. Leave it out, or build a new engine.");
  }
  const LoadOptions& opened = state.opened_with;
  BuildOptions options = options_for(module.settings);
  options.target = state.target;
  options.shapes = module.profiles;
  options.tune = Tune::none;
  options.schedule_seed = module.seed;
  options.cache = opened.cache;
  options.use_cache = opened.use_cache;
  options.engine_cache_size = 0;
  options.calibrate = given.calibrate;
  options.device = opened.device;
  options.workspace = module.workspace;
  options.threads = opened.threads;
  options.nvrtc = opened.nvrtc;
  options.plugins = opened.plugins;
  options.observer = given.observer;
  for (const ir::Port& port : std::span(module.graph.outputs).subspan(module.own_outputs))
    options.outputs.push_back(port.name);
  return options;
}

}  // namespace

Engine refit(const Engine& engine, const Reader& read, const RefitOptions& options) {
  const Module& module = engine.state().module;
  const auto read_alike = [&](const ir::ReadOptions& read_options) {
    ir::Model model = read(read_options);
    const std::string before = signature(module.graph, module.own_outputs);
    if (const std::string now = signature(model.graph, model.own_outputs); now != before)
      fail("the model is {}, and the engine is {}. Refit changes only weights: build a new engine.", now, before);
    return model;
  };
  return build(Source{.read = read_alike, .artifacts = module.artifacts}, options_of(engine.state(), options));
}

}  // namespace engine

Engine refit(const Engine& engine, const std::filesystem::path& model, const RefitOptions& options) {
  return engine::refit(engine, engine::reader_of_file(model), options);
}
Engine refit(const Engine& engine, std::span<const std::byte> model, const RefitOptions& options) {
  return engine::refit(engine, engine::reader_of_bytes({reinterpret_cast<const char*>(model.data()), model.size()}),
                       options);
}

}  // namespace isobit
