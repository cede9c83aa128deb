#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "remarks.hpp"
#include "syntax.hpp"

namespace isobit::exec {
namespace {

constexpr const char* kBuilding = "Building";
/// CLI11's own checks print the largest double as their limit.
constexpr int kLargest = 1'000'000'000;

/// The flags whose values need more work.
struct Texts {
  std::string shapes, inputs, input_formats, output_formats, layer_precisions, layer_output_types, sparsity;
  std::vector<std::string> plugins;
  int level = 3;
};

/// Calls `visit` with each flag and its reason.
template <class Visit>
void for_each_flag(std::span<const Remark> remarks, const Visit& visit) {
  for (const Remark& remark : remarks) {
    for (const std::string_view flag : split(remark.flags, ',')) visit(std::string(flag), remark.reason);
  }
}

/// A switch may be given as --fp16=false.
bool is_on(const CLI::App& app, const char* flag) { return app.count(flag) != 0 && app[flag]->as<bool>(); }

void declare(CLI::App& app, Flags& flags, Texts& texts) {
  app.option_defaults()->group("Model");
  auto* onnx = app.add_option("--onnx", flags.onnx, "The model to build an engine from");
  app.add_option("--loadEngine", flags.load_engine, "A saved engine to load instead")->excludes(onnx);
  app.add_option("--saveEngine", flags.save_engine, "Where to save the engine");
  app.add_flag("--skipInference,--buildOnly", flags.skip_inference, "Do not run the engine");
  app.add_option("--staticPlugins,--plugins", texts.plugins, "A shared library of isobit plugins");

  app.option_defaults()->group(kBuilding);
  app.add_flag("--fp16")->description("Compute in float16; inputs and outputs keep their types");
  app.add_flag("--bf16")->description("Compute in bfloat16");
  app.add_flag("--tf32")->description("Let tensor cores take float32 products");
  app.add_flag("--int8")->description("Quantise to INT8, with the scales of the samples in --loadInputs");
  app.add_flag("--fp8")->description("The same for float8");
  app.add_flag("--int4")->description("Quantise the weights to 4 bits");
  app.add_flag("--best")->description("--fp16, and --int8 if there are samples");
  app.add_flag("--stronglyTyped")
      ->description("Keep the model's own types (the default)")
      ->excludes("--fp16", "--bf16", "--int8", "--fp8", "--int4", "--best");
  app.add_flag("--noTF32")->description("Do not use TF32 (the default)")->excludes("--tf32");
  app.add_option("--layerPrecisions", texts.layer_precisions, "Layers to keep in float32, as /head/*:fp32");
  app.add_option("--layerOutputTypes", texts.layer_output_types, "The same");
  app.add_option("--precisionConstraints")
      ->description("Layers are always kept as asked")
      ->type_name("TEXT")
      ->check(CLI::IsMember({"none", "obey", "prefer"}));
  app.add_option("--inputIOFormats", texts.input_formats, "The inputs' types, as fp16:chw for all, or one for each");
  app.add_option("--outputIOFormats", texts.output_formats, "The outputs' types");
  const auto repeated = [&](const char* flag, const char* type, const char* description) {
    return app.add_option(flag)->description(description)->type_name(type)->take_all();
  };
  repeated("--profile", "UINT", "The number of the profile that the next three flags describe (0)")
      ->check(CLI::Range(0, 1000));
  repeated("--minShapes", "TEXT", "The least shapes, as x:1x3x224x224,y:1x8");
  repeated("--optShapes", "TEXT", "The shapes to tune for");
  repeated("--maxShapes", "TEXT", "The largest shapes");
  app.add_option("--builderOptimizationLevel", texts.level, "0 times no kernel, 1 to 3 a few, 4 and 5 many")
      ->check(CLI::Range(0, 5));

  app.option_defaults()->group("Running");
  Schedule& schedule = flags.schedule;
  app.add_option("--shapes", texts.shapes, "The shapes to run; also those to build for, if there are no others");
  app.add_option("--useProfile", flags.profile, "The profile whose usual shapes are run (0)");
  app.add_option("--infStreams,--streams", flags.streams, "Contexts that run side by side (1)")
      ->check(CLI::Range(1, 256));
  app.add_option("--loadInputs", texts.inputs, "Files of raw elements, as x:x.bin,y:y.bin; random by default");
  app.add_option("--seed", flags.seed, "The seed of random operators (0)");
  app.add_option("--iterations", schedule.iterations, "The least number of timed runs (10)")
      ->check(CLI::Range(0, kLargest));
  app.add_option("--duration", schedule.seconds, "The least seconds of timed runs (3)")
      ->check(CLI::Range(0.0, 1.0 * kLargest));
  app.add_option("--warmUp", schedule.warm_up_ms, "Milliseconds of runs before (200)")
      ->check(CLI::Range(0.0, 1.0 * kLargest));
  app.add_flag("--useCudaGraph")->description("Launch a run as one CUDA graph (always so)");
  app.add_flag("--noDataTransfers")->description("Leave the tensors on the GPU (the default)");
  app.add_flag("--includeDataTransfers", schedule.includes_transfers, "Copy them to and from the GPU in every run")
      ->excludes("--noDataTransfers");

  app.option_defaults()->group("Reporting");
  app.add_flag("--dumpProfile", flags.dump_profile, "Print each kernel's time");
  app.add_flag("--dumpOutput", flags.dump_output, "Print the outputs");
  app.add_flag("--dumpLayerInfo", flags.dump_layers, "Print each kernel, with the nodes that it computes");
  app.add_flag("--dumpOptimizationProfile", flags.dump_shapes, "Print each profile's shapes");
  app.add_option("--exportProfile", flags.export_profile, "Write each kernel's time to a JSON file");
  app.add_option("--exportLayerInfo", flags.export_layers, "Write the kernels to a JSON file");
  app.add_option("--exportTimes", flags.export_times, "Write each run's times to a JSON file");
  app.add_option("--exportOutput", flags.export_output, "Write the outputs to a JSON file");
  app.add_flag("--verbose", flags.verbose, "Print the stages of a build, and the tuner's times");

  app.option_defaults()->group("System");
  app.add_option("--device", flags.build.device, "The number of the GPU")->check(CLI::Range(0, kLargest));
  app.add_flag("--noBuilderCache")->description("Neither read nor write the cache folder");
  app.add_option("--target", flags.build.target, "auto, cpu, cuda, or sm_90 and the like to build without a GPU");
  app.add_option("--cpuThreads", flags.build.threads, "Threads on the CPU; all by default")
      ->check(CLI::Range(1, kLargest));

  app.option_defaults()->group("");
  app.add_option("--sparsity", texts.sparsity)->check(CLI::IsMember({"disable", "enable", "force"}));
  const auto accept = [&](const std::string& flag, std::string_view) {
    app.add_option(flag)->expected(0, 1)->take_all();
  };
  for_each_flag(flags_without_effect(), accept);
  for_each_flag(refused_flags(), accept);
}

void refuse_unknown(const CLI::App& app) {
  const std::vector<std::string> unknown = app.remaining();
  if (unknown.empty()) return;
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  const std::string word = unknown[0].substr(0, unknown[0].find('='));
  fail("there is no flag '{}'. The nearest is {}; --help lists them all.", word, nearest(word, names));
}

/// Shapes belong to the --profile before them.
std::vector<ProfileFlags> profiles_of(const CLI::App& app) {
  static constexpr std::array kBounds{"--minShapes", "--optShapes", "--maxShapes"};
  std::vector<ProfileFlags> profiles(1);
  std::map<const CLI::Option*, std::size_t> taken;
  std::size_t current = 0;
  for (const CLI::Option* option : app.parse_order()) {
    const std::string name = option->get_name();
    if (name == "--profile") {
      current = option->as<std::vector<std::size_t>>().at(taken[option]++);
      if (current > profiles.size()) fail("--profile={} skips a number. Count the profiles from 0.", current);
      profiles.resize(std::max(profiles.size(), current + 1));
    } else if (const auto* const bound = std::ranges::find(kBounds, name); bound != kBounds.end()) {
      Shapes& shapes = profiles[current].at(bound - kBounds.begin());
      if (!shapes.empty()) fail("{} comes twice for one profile. Put commas between its inputs.", name);
      shapes = parse_shapes(name, option->results().at(taken[option]++));
    }
  }
  return profiles;
}

/// Scripts that pass every flag give these the values with which trtexec leaves them off.
bool is_turned_off(std::string_view flag, std::string_view value) {
  return (flag == "--useDLACore" && value == "-1") || (flag == "--weightStreamingBudget" && value == "-2");
}

void remark_on_flags(const CLI::App& app, const Texts& texts, Flags& flags) {
  const auto has = [&](const std::string& flag) { return app.count(flag) != 0; };
  const auto has_no_effect = [&](const std::string& flag, std::string_view reason) {
    if (has(flag)) flags.warnings.push_back(format("{} has no effect: {}.", flag, reason));
  };
  for_each_flag(refused_flags(), [&](const std::string& flag, std::string_view reason) {
    if (has(flag) && !is_turned_off(flag, app[flag]->results().back())) fail("{} is not supported: {}.", flag, reason);
  });
  if (texts.sparsity == "force")
    fail("--sparsity=force is not supported: it overwrites weights with zeros. Prune the model itself.");
  for (const std::string& sizes : app["--memPoolSize"]->results()) check_pool_sizes("--memPoolSize", sizes);
  for_each_flag(flags_without_effect(), has_no_effect);
  if (texts.sparsity == "enable") has_no_effect("--sparsity", "sparse kernels would add in another order");
  if (flags.onnx.empty()) {
    for (const CLI::Option* option : app.get_options()) {
      if (option->get_group() == kBuilding)
        has_no_effect(option->get_name(), "a loaded engine keeps what it was built with");
    }
  }
}

/// The first of these flags that is given. An engine has only one such setting, so the others get a warning.
template <class Value>
std::pair<std::string, Value> first_given(const CLI::App& app,
                                          std::initializer_list<std::pair<const char*, Value>> choices, Flags& flags) {
  std::pair<std::string, Value> chosen{};
  for (const auto& [flag, value] : choices) {
    if (!is_on(app, flag) || flags.onnx.empty()) continue;
    if (chosen.first.empty()) chosen = {flag, value};
    if (value != chosen.second && std::string_view(flag) != "--best")
      flags.warnings.push_back(format("{} has no effect: an engine cannot have it beside {}.", flag, chosen.first));
  }
  return chosen;
}

}  // namespace

std::optional<Flags> parse_flags(int argc, const char* const* argv) {
  CLI::App app("Builds, runs and times isobit engines. It takes trtexec's flags.", "isobit-exec");
  Flags flags;
  Texts texts;
  app.allow_extras();
  app.set_version_flag("--version", format("isobit-exec {}", version()));
  declare(app, flags, texts);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    fail("{}. --help lists the flags.", error.what());
  }
  refuse_unknown(app);
  remark_on_flags(app, texts, flags);
  if (flags.onnx.empty() && flags.load_engine.empty())
    fail("there is no model. Pass --onnx=FILE or --loadEngine=FILE.");

  BuildOptions& build = flags.build;
  build.precision = first_given<Precision>(app,
                                           {{"--fp16", Precision::fp16},
                                            {"--bf16", Precision::bf16},
                                            {"--best", Precision::fp16},
                                            {"--tf32", Precision::tf32}},
                                           flags)
                        .second;
  std::tie(flags.quantize_flag, build.quantize) = first_given<Quantize>(
      app,
      {{"--int8", Quantize::int8}, {"--fp8", Quantize::fp8}, {"--int4", Quantize::int4}, {"--best", Quantize::int8}},
      flags);
  build.tune = texts.level == 0 ? Tune::none : texts.level <= 3 ? Tune::fast : Tune::full;
  build.use_cache = !is_on(app, "--noBuilderCache");
  flags.schedule.iterations = std::max(flags.schedule.iterations, 1);
  flags.profiles = profiles_of(app);
  flags.input_types = parse_formats("--inputIOFormats", texts.input_formats);
  flags.output_types = parse_formats("--outputIOFormats", texts.output_formats);
  flags.layer_precisions = parse_layer_types("--layerPrecisions", texts.layer_precisions);
  flags.layer_output_types = parse_layer_types("--layerOutputTypes", texts.layer_output_types);
  for (const std::string& library : texts.plugins)
    std::ranges::move(load_plugins(library), std::back_inserter(build.plugins));
  flags.shapes = parse_shapes("--shapes", texts.shapes);
  flags.input_files = parse_files("--loadInputs", texts.inputs);
  return flags;
}

}  // namespace isobit::exec
