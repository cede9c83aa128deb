// isobit-exec: builds, runs and times engines, with trtexec's flags. Exit status: 0 for success, 2 for any failure.
#include <utf8.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <filesystem>
#include <future>
#include <iostream>
#include <ranges>

#include "base/file.hpp"
#include "base/text.hpp"
#include "engine/state.hpp"
#include "inputs.hpp"
#include "model.hpp"
#include "report.hpp"

namespace isobit::exec {
namespace {

namespace fs = std::filesystem;

/// Control characters, line separators, and the marks that change the direction of text.
bool steers_a_terminal(char32_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

/// A name from a model must stay text.
std::string printable(std::string_view line) {
  std::string text;
  const std::string valid = valid_utf8(line);
  for (auto at = valid.begin(); at != valid.end();) {
    const char32_t c = utf8::unchecked::next(at);
    if (steers_a_terminal(c)) {
      text += format(c < 0x100 ? "\\x{:02x}" : "\\u{:04x}", static_cast<unsigned>(c));
    } else {
      utf8::unchecked::append(c, std::back_inserter(text));
    }
  }
  return text;
}

/// Each line starts with its kind: [V]erbose, [I]nformation, [W]arning or [E]rror. The last two go to standard error.
void print(char kind, std::string_view text) {
  std::ostream& stream = kind == 'W' || kind == 'E' ? std::cerr : std::cout;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    stream << '[' << kind << "] " << printable(line) << '\n';
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  stream.flush();
}

Observer observer_for(bool verbose) {
  return {.message =
              [verbose](Severity severity, std::string_view text) {
                if (verbose || severity != Severity::detail) print("VIW"[static_cast<int>(severity)], text);
              },
          .progress =
              [verbose](std::string_view stage, int done, int total) {
                if (verbose) print('V', format("{}: {}/{}", stage, done, total));
              }};
}

/// Any other suffix, such as .plan or .out, says nothing about a file's format.
constexpr auto kKnownSuffixes = std::to_array<std::string_view>(
    {".isobit", ".onnx", ".pb", ".npy", ".npz", ".json", ".html", ".csv", ".tsv", ".pt", ".safetensors", ".raw"});

/// Before the build, so that a wrong path does not cost one.
void check_destination(const fs::path& path, std::string_view own_suffix, const Flags& flags) {
  std::error_code missing;
  if (path.has_parent_path() && !fs::is_directory(path.parent_path(), missing))
    fail("the folder of '{}' does not exist. Create it, or name another file.", path.string());
  if (fs::equivalent(path, flags.onnx, missing))
    fail("'{}' is the model, and would be overwritten. Name another file.", path.string());
  std::string suffix = path.extension();
  std::ranges::transform(suffix, suffix.begin(), [](unsigned char c) { return std::tolower(c); });
  if (suffix != own_suffix && std::ranges::count(kKnownSuffixes, suffix) != 0)
    fail("'{}' would not be a {} file. End its name with {}.", path.string(), suffix, own_suffix);
}

Engine open(const Flags& flags) {
  const BuildOptions& options = flags.build;
  if (!flags.onnx.empty()) {
    static constexpr std::array kPrecisions{"model", "fp16", "bf16", "tf32"};
    static constexpr std::array kTunes{"none", "fast", "full"};
    print('I', format("Building with precision {} and tune {}", kPrecisions.at(static_cast<int>(options.precision)),
                      kTunes.at(static_cast<int>(options.tune))));
    return build_model(flags);
  }
  return load(flags.load_engine, {.target = options.target,
                                  .use_cache = options.use_cache,
                                  .device = options.device,
                                  .threads = options.threads,
                                  .plugins = options.plugins,
                                  .observer = options.observer});
}

void write(const std::string& path, const std::string& text) {
  write_atomically(path, std::array<std::string_view, 1>{text}, Durability::process_crash);
}

/// The runs of all benches side by side, each on a thread of its own.
Trace repeat(std::deque<Bench>& benches, int least_runs, double least_ms, bool includes_transfers) {
  std::vector<std::future<Trace>> others;
  for (Bench& bench : benches | std::views::drop(1))
    others.push_back(std::async(std::launch::async, &Bench::repeat, &bench, least_runs, least_ms, includes_transfers));
  Trace all = benches[0].repeat(least_runs, least_ms, includes_transfers);
  for (std::future<Trace>& other : others) {
    const Trace trace = other.get();
    all.runs.insert(all.runs.end(), trace.runs.begin(), trace.runs.end());
    all.milliseconds = std::max(all.milliseconds, trace.milliseconds);
  }
  std::ranges::stable_sort(all.runs, {}, &Run::start);
  return all;
}

void run(const Engine& engine, const Flags& flags) {
  std::vector<Tensor> inputs;
  for (const auto& [tensor, file] : make_inputs(engine.inputs(), engine.state().module.profiles, flags)) {
    print('I', format("Input {}: {} {}, {}", engine.inputs()[inputs.size()].name, name_of(tensor.dtype),
                      to_string(tensor.shape), file.empty() ? "random" : "from " + file));
    inputs.push_back(tensor);
  }
  std::deque<Bench> benches;
  for (int i = 0; i < flags.streams; ++i) benches.emplace_back(engine, inputs, flags.build.device, flags.seed);
  Bench& bench = benches[0];
  const Schedule& schedule = flags.schedule;
  // At least the run that makes the CUDA graph.
  const Trace warm_up = repeat(benches, 1, schedule.warm_up_ms, schedule.includes_transfers);
  const auto [runs, milliseconds] =
      repeat(benches, schedule.iterations, 1000 * schedule.seconds, schedule.includes_transfers);
  print('I', format("Warmup completed {} queries over {:.6g} ms", warm_up.runs.size(), warm_up.milliseconds));
  print('I', format("Timing trace has {} queries over {:.6g} s", runs.size(), milliseconds / 1000));
  print('I', performance_summary(engine, runs));
  if (!flags.export_times.empty()) write(flags.export_times, times_as_json(runs));
  if (flags.dump_output) print('I', "=== Outputs ===\n" + outputs_as_json(engine, bench.outputs()));
  if (!flags.export_output.empty()) write(flags.export_output, outputs_as_json(engine, bench.outputs()));
  if (!flags.dump_profile && flags.export_profile.empty()) return;
  const std::vector<double> times = bench.time_kernels();
  if (flags.dump_profile) print('I', kernel_profile(engine, times));
  if (!flags.export_profile.empty()) write(flags.export_profile, profile_as_json(engine, times));
}

void execute(Flags flags) {
  for (const std::string& warning : flags.warnings) print('W', warning);
  check_destination(flags.save_engine, ".isobit", flags);
  for (const std::string* path :
       {&flags.export_times, &flags.export_output, &flags.export_profile, &flags.export_layers})
    check_destination(*path, ".json", flags);
  flags.build.observer = observer_for(flags.verbose);
  const auto start = std::chrono::steady_clock::now();
  const Engine engine = open(flags);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  print('I', format("Engine {} in {:.3f} sec: target {}, arithmetic {}, fingerprint {}",
                    flags.onnx.empty() ? "loaded" : "built", taken.count(), engine.target(), engine.arithmetic(),
                    engine.fingerprint()));
  if (!flags.save_engine.empty()) engine.save(flags.save_engine);
  if (flags.dump_shapes) print('I', profile_list(engine.state().module.profiles));
  if (flags.dump_layers) print('I', layer_list(engine));
  if (!flags.export_layers.empty()) write(flags.export_layers, layers_as_json(engine));
  if (!flags.skip_inference) run(engine, flags);
  std::cout << "&&&& PASSED isobit-exec\n";
}

}  // namespace
}  // namespace isobit::exec

int main(int argc, char** argv) try {
  if (auto flags = isobit::exec::parse_flags(argc, argv)) isobit::exec::execute(std::move(*flags));
} catch (const std::exception& error) {
  isobit::exec::print('E', error.what());
  std::cout << "&&&& FAILED isobit-exec\n";
  return 2;
}
