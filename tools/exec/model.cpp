#include "model.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/file.hpp"
#include "base/text.hpp"
#include "engine/build.hpp"
#include "inputs.hpp"
#include "mxnet/reader.hpp"
#include "syntax.hpp"

namespace isobit::exec {
namespace {

void warn(const BuildOptions& options, const std::string& text) { options.observer.message(Severity::warning, text); }

/// As in trtexec, a shape that is left out is the next smaller one that is given, or else the next larger.
Profile profile_of(const ProfileFlags& given, const Shapes& to_run, std::span<const std::string> inputs) {
  std::map<std::string, std::array<std::optional<Ints>, 3>> bounds;
  for (std::size_t bound = 0; bound < given.size(); ++bound) {
    for (const auto& [name, shape] : for_each_match(given.at(bound), inputs)) bounds[name].at(bound) = shape;
  }
  for (const auto& [name, shape] : for_each_match(to_run, inputs)) bounds.insert({name, {shape}});
  Profile profile;
  for (const auto& [name, shapes] : bounds) {
    const auto& [min, opt, max] = shapes;
    const Ints usual = opt.value_or(min.value_or(max.value_or(Ints())));
    profile[name] = {min.value_or(usual), usual, max.value_or(usual)};
  }
  return profile;
}

ir::Graph read_graph(const Flags& flags, const BuildOptions& options, const onnx::PortEdits& edits) {
  const ir::ReadOptions reading{.plugins = options.plugins, .profiles = engine::input_ranges(options.shapes)};
  return engine::reader_of_file(flags.onnx, edits)(reading).graph;
}

/// One type stands for all ports of its kind: float16 leaves a model's integers alone.
void add_types(std::string_view flag, const std::vector<DType>& types, const std::vector<TensorInfo>& ports,
               onnx::PortEdits& edits) {
  if (types.empty()) return;
  if (types.size() != 1 && types.size() != ports.size())
    fail("{} has {} formats for {} tensors. Give one for each, or one for all.", flag, types.size(), ports.size());
  const auto is_alike = [&](const TensorInfo& port) { return is_float(port.dtype) == is_float(types[0]); };
  const bool spares_others = types.size() == 1 && std::ranges::any_of(ports, is_alike);
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (!spares_others || is_alike(ports[i])) edits.types[ports[i].name] = types[i % types.size()];
  }
}

void keep_layers(const Flags& flags, const onnx::Outline& outline, BuildOptions& options) {
  std::vector<std::string> names;
  names.reserve(outline.layers.size());
  for (const onnx::Layer& layer : outline.layers) names.push_back(layer.name);
  bool is_lowered = false;
  for (const auto* types : {&flags.layer_precisions, &flags.layer_output_types}) {
    for (const auto& [name, type] : for_each_match(*types, names)) {
      if (std::ranges::count(names, name) == 0)
        fail("the model has no layer '{}'. The nearest is '{}'.", name, nearest(name, names));
      if (type.find("fp32") != std::string::npos) options.keep_fp32.push_back(name);
      is_lowered = is_lowered || type.find("fp32") == std::string::npos;
    }
  }
  if (is_lowered)
    warn(options, "A layer's type has no effect unless it is fp32: the precision's rules choose among the others.");
}

/// Scales are never invented: they come from the model, from its weights, or from files of inputs.
void settle_quantisation(const Flags& flags, const onnx::Outline& outline, const onnx::PortEdits& edits,
                         BuildOptions& options) {
  if (outline.is_quantised()) options.quantize = Quantize::none;
  if (options.quantize == Quantize::none || options.quantize == Quantize::int4) return;
  if (!flags.input_files.empty()) {
    const ir::Graph graph = read_graph(flags, options, edits);
    const std::vector<TensorInfo> ports = engine::infos_of(graph, graph.inputs);
    const std::vector<Input> inputs = make_inputs(ports, options.shapes, flags);
    if (std::ranges::none_of(inputs, &std::string::empty, &Input::file)) {
      Sample& sample = options.calibrate.emplace_back();
      for (std::size_t i = 0; i < ports.size(); ++i) sample[ports[i].name] = inputs[i].tensor;
      return;
    }
  }
  constexpr std::string_view kRemedy =
      "Pass typical values for every input with --loadInputs, or a model with Q/DQ nodes.";
  if (flags.quantize_flag != "--best")
    fail("{} needs scales, and isobit invents none. {}", flags.quantize_flag, kRemedy);
  warn(options, format("--best does not use INT8, since there is nothing to take scales from. {}", kRemedy));
  options.quantize = Quantize::none;
}

}  // namespace

Engine build_model(const Flags& flags) {
  BuildOptions options = flags.build;
  onnx::Outline outline;
  if (!mxnet::is_checkpoint(flags.onnx)) {
    const MappedFile file(flags.onnx);
    try {
      outline = onnx::read_outline(file.bytes());
    } catch (Error& error) {
      rethrow_at(format("'{}'", flags.onnx), error);
    }
  }
  for (std::size_t i = 0; i < flags.profiles.size(); ++i) {
    Profile profile = profile_of(flags.profiles[i], i == flags.profile ? flags.shapes : Shapes(), outline.inputs);
    if (!profile.empty() || flags.profiles.size() > 1) options.shapes.push_back(std::move(profile));
  }
  keep_layers(flags, outline, options);

  onnx::PortEdits edits;
  if (!flags.input_types.empty() || !flags.output_types.empty()) {
    const ir::Graph graph = read_graph(flags, options, {});
    add_types("--inputIOFormats", flags.input_types, engine::infos_of(graph, graph.inputs), edits);
    add_types("--outputIOFormats", flags.output_types, engine::infos_of(graph, graph.outputs), edits);
  }
  settle_quantisation(flags, outline, edits, options);
  return edits.empty() ? build(flags.onnx, options) : engine::build(engine::reader_of_file(flags.onnx, edits), options);
}

}  // namespace isobit::exec
