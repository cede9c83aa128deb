#include "flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "syntax.hpp"

namespace isobit::exec {
namespace {

struct Remark {
  const char* flag;
  const char* reason;
};

constexpr const char* kNoScratch =
    "as in TensorRT it does not limit the inner tensors, and isobit's kernels need no other memory";
constexpr auto kWithoutEffect = std::to_array<Remark>({
    {"--memPoolSize", kNoScratch},
    {"--workspace", kNoScratch},
    {"--timingCacheFile", "isobit keeps timings and kernels in its cache folder, which $ISOBIT_CACHE names"},
    {"--explicitBatch", "the batch is always an axis of the inputs"},
    {"--useSpinWait", "the GPU's own clock takes the times"},
    {"--avgRuns", "every run is timed by itself"},
    {"--percentile", "the summary has 90, 95 and 99, and --exportTimes writes every time"},
    {"--separateProfileRun", "the profile is always a run of its own"},
    {"--profilingVerbosity", "an engine always keeps the names of its nodes"},
    {"--tacticSources", "isobit has only kernels of its own"},
    {"--versionCompatible", "every engine file loads in later releases"},
    {"--hardwareCompatibilityLevel", "an engine is compiled again for the GPU that loads it"},
});

constexpr const char* kNotQuantised = "isobit does not quantise a model. Pass --fp16, or a model with Q/DQ nodes";
constexpr const char* kOwnTypes = "inputs and outputs keep the model's types and are row-major. Change the model";
constexpr const char* kOneStream = "runs are timed on one stream. Leave the flag out";
constexpr auto kRefused = std::to_array<Remark>({
    {"--int8", kNotQuantised},
    {"--calib", kNotQuantised},
    {"--best", kNotQuantised},
    {"--fp8", "isobit has no float8. Pass --fp16"},
    {"--int4", "isobit has no int4. Pass --fp16"},
    {"--inputIOFormats", kOwnTypes},
    {"--outputIOFormats", kOwnTypes},
    {"--layerPrecisions", "use `isobit build --keep-fp32` to leave nodes in float32"},
    {"--streams", kOneStream},
    {"--infStreams", kOneStream},
    {"--exportProfile", "pass --dumpProfile, or use `isobit bench --profile --json`"},
    {"--useDLACore", "isobit has no back end for the DLA. Leave the flag out"},
});

/// The flags whose values need more work.
struct Texts {
  std::string shapes, min_shapes, opt_shapes, max_shapes, inputs;
  std::vector<std::string> plugins;
  int level = 3;
};

void declare(CLI::App& app, Flags& flags, Texts& texts) {
  app.option_defaults()->group("Model");
  auto* onnx = app.add_option("--onnx", flags.onnx, "The model to build an engine from");
  app.add_option("--loadEngine", flags.load_engine, "A saved engine to load instead")->excludes(onnx);
  app.add_option("--saveEngine", flags.save_engine, "Where to save the engine");
  app.add_option("--staticPlugins,--plugins", texts.plugins, "A shared library of isobit plugins");

  app.option_defaults()->group("Building");
  app.add_flag("--fp16")->description("Compute in float16; inputs and outputs keep their types");
  app.add_flag("--bf16")->description("Compute in bfloat16");
  app.add_flag("--stronglyTyped")
      ->description("Keep the model's own types (the default)")
      ->excludes("--fp16", "--bf16");
  app.add_flag("--noTF32")->description("Never use TF32 (always so)");
  app.add_option("--minShapes", texts.min_shapes, "The least shapes, as x:1x3x224x224,y:1x8");
  app.add_option("--optShapes", texts.opt_shapes, "The shapes to tune for");
  app.add_option("--maxShapes", texts.max_shapes, "The largest shapes");
  app.add_option("--builderOptimizationLevel", texts.level, "0 times no kernel, 1 to 3 a few, 4 and 5 many")
      ->check(CLI::Range(0, 5));
  app.add_flag("--skipInference,--buildOnly", flags.skip_inference, "Do not run the engine");

  app.option_defaults()->group("Running");
  Schedule& schedule = flags.schedule;
  app.add_option("--shapes", texts.shapes, "The shapes to run; also those to build for, if there are no others");
  app.add_option("--loadInputs", texts.inputs, "Files of raw elements, as x:x.bin,y:y.bin; random by default");
  app.add_option("--seed", flags.seed, "The seed of random operators (0)");
  app.add_option("--iterations", schedule.iterations, "The least number of timed runs (10)")
      ->check(CLI::PositiveNumber);
  app.add_option("--duration", schedule.seconds, "The least seconds of timed runs (3)")->check(CLI::NonNegativeNumber);
  app.add_option("--warmUp", schedule.warm_up_ms, "Milliseconds of runs before (200)")->check(CLI::NonNegativeNumber);
  app.add_flag("--useCudaGraph")->description("Launch a run as one CUDA graph (always so)");
  app.add_flag("--noDataTransfers")->description("Leave the tensors on the GPU (the default)");
  app.add_flag("--includeDataTransfers", schedule.includes_transfers, "Copy them to and from the GPU in every run")
      ->excludes("--noDataTransfers");

  app.option_defaults()->group("Reporting");
  app.add_flag("--dumpProfile", flags.dump_profile, "Print each kernel's time");
  app.add_flag("--dumpOutput", flags.dump_output, "Print the outputs");
  app.add_option("--exportTimes", flags.export_times, "Write each run's times to a JSON file");
  app.add_option("--exportOutput", flags.export_output, "Write the outputs to a JSON file");
  app.add_flag("--verbose", flags.verbose, "Print the stages of a build, and the tuner's times");

  app.option_defaults()->group("System");
  app.add_option("--device", flags.build.device, "The number of the GPU")->check(CLI::NonNegativeNumber);
  app.add_option("--target", flags.build.target, "auto, cpu, cuda, or sm_90 and the like to build without a GPU");
  app.add_option("--cpuThreads", flags.build.threads, "Threads on the CPU; all by default")->check(CLI::PositiveNumber);

  app.option_defaults()->group("");
  const auto accept = [&](const Remark& remark) { app.add_option(remark.flag)->expected(0, 1); };
  std::ranges::for_each(kWithoutEffect, accept);
  std::ranges::for_each(kRefused, accept);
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

/// As in trtexec, one set of shapes stands for all three.
std::vector<Profile> profiles_of(const Texts& texts) {
  const bool is_range = !texts.min_shapes.empty() || !texts.max_shapes.empty();
  const Shapes opt = is_range || !texts.opt_shapes.empty() ? parse_shapes("--optShapes", texts.opt_shapes)
                                                           : parse_shapes("--shapes", texts.shapes);
  const Shapes min = is_range ? parse_shapes("--minShapes", texts.min_shapes) : opt;
  const Shapes max = is_range ? parse_shapes("--maxShapes", texts.max_shapes) : opt;
  Profile profile;
  for (const Shapes* shapes : {&min, &opt, &max}) {
    for (const auto& [name, shape] : *shapes) {
      if (!min.contains(name) || !opt.contains(name) || !max.contains(name))
        fail("input '{}' needs all of --minShapes, --optShapes and --maxShapes. Give it all three.", name);
      profile[name] = {min.at(name), opt.at(name), max.at(name)};
    }
  }
  return profile.empty() ? std::vector<Profile>() : std::vector{profile};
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
  const auto has = [&](const char* flag) { return app.count(flag) != 0; };
  for (const auto& [flag, reason] : kRefused) {
    if (has(flag)) fail("{} is not supported: {}.", flag, reason);
  }
  if (flags.onnx.empty() && flags.load_engine.empty())
    fail("there is no model. Pass --onnx=FILE or --loadEngine=FILE.");
  for (const std::string& sizes : app["--memPoolSize"]->results()) check_pool_sizes("--memPoolSize", sizes);
  for (const auto& [flag, reason] : kWithoutEffect) {
    if (has(flag)) flags.warnings.push_back(format("{} has no effect: {}.", flag, reason));
  }
  for (const char* flag : {"--fp16", "--bf16", "--minShapes", "--optShapes", "--maxShapes"}) {
    if (has(flag) && flags.onnx.empty())
      flags.warnings.push_back(format("{} has no effect: a loaded engine keeps what it was built with.", flag));
  }
  if (has("--fp16") && has("--bf16"))
    flags.warnings.emplace_back("--bf16 has no effect beside --fp16: an engine has one precision.");

  BuildOptions& build = flags.build;
  build.precision = has("--fp16") ? Precision::fp16 : has("--bf16") ? Precision::bf16 : Precision::model;
  build.tune = texts.level == 0 ? Tune::none : texts.level <= 3 ? Tune::fast : Tune::full;
  build.shapes = profiles_of(texts);
  for (const std::string& library : texts.plugins)
    std::ranges::move(load_plugins(library), std::back_inserter(build.plugins));
  flags.shapes = parse_shapes("--shapes", texts.shapes);
  flags.input_files = parse_files("--loadInputs", texts.inputs);
  return flags;
}

}  // namespace isobit::exec
