#include "report.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/tensor.hpp"
#include "base/text.hpp"

namespace isobit::exec {
namespace {

using Json = nlohmann::ordered_json;

template <class Time>
std::string statistics(std::string_view label, std::span<const Run> runs, Time time) {
  std::vector<double> times;
  times.reserve(runs.size());
  for (const Run& run : runs) times.push_back(std::invoke(time, run));
  std::ranges::sort(times);
  const std::size_t count = times.size();
  // The least time that so many runs in a hundred do not exceed.
  const auto percentile = [&](std::size_t share) { return times[(share * count + 99) / 100 - 1]; };
  return format(
      "{}: min = {:.6g} ms, max = {:.6g} ms, mean = {:.6g} ms, median = {:.6g} ms, percentile(90%) = {:.6g} ms, "
      "percentile(95%) = {:.6g} ms, percentile(99%) = {:.6g} ms\n",
      label, times.front(), times.back(), std::reduce(times.begin(), times.end()) / static_cast<double>(count),
      std::midpoint(times[(count - 1) / 2], times[count / 2]), percentile(90), percentile(95), percentile(99));
}

Json element_of(const Tensor& tensor, std::int64_t index) {
  if (tensor.dtype == DType::u64) return tensor.as<std::uint64_t>()[index];
  if (!is_float(tensor.dtype)) return integer_at(tensor, index);
  const double value = real_at(tensor, index);
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-Infinity" : "Infinity";
  return value;
}

/// On one line, with spaces, and in ASCII.
std::string text_of(const Json& document) {
  std::string text = document.dump(0, ' ', true, Json::error_handler_t::replace);
  std::ranges::replace(text, '\n', ' ');
  return text + '\n';
}

Json kernels_of(const Engine& engine) { return Json::parse(engine.describe())["kernels"]; }

std::string layer_name(const Json& kernel) {
  return kernel["kind"].get<std::string>() + ": " + join(kernel["fused"], " + ", [](const Json& node) {
           const auto name = node["name"].get<std::string>();
           return name.empty() ? node["type"].get<std::string>() : name;
         });
}

/// Those of the plan that ran.
std::vector<std::pair<std::string, double>> timed_layers(const Engine& engine, std::span<const double> times) {
  const Json kernels = kernels_of(engine);
  const Json* slowest = times.empty() ? nullptr : &kernels[std::ranges::max_element(times) - times.begin()];
  std::vector<std::pair<std::string, double>> layers;
  for (std::size_t i = 0; i < times.size(); ++i) {
    if (kernels[i]["profile"] == (*slowest)["profile"] && kernels[i]["variant"] == (*slowest)["variant"])
      layers.emplace_back(layer_name(kernels[i]), times[i]);
  }
  return layers;
}

}  // namespace

std::string performance_summary(const Engine& engine, std::span<const Run> runs) {
  double end = 0;
  for (const Run& run : runs) end = std::max(end, run.start + run.latency());
  const double seconds = (end - runs.front().start) / 1000;
  std::string text =
      format("=== Performance summary ===\nThroughput: {:.6g} qps\n", static_cast<double>(runs.size()) / seconds);
  text += statistics("Latency", runs, &Run::latency);
  if (engine.target() != "cpu") {
    text += statistics("Enqueue Time", runs, &Run::enqueue) + statistics("H2D Latency", runs, &Run::upload) +
            statistics("GPU Compute Time", runs, &Run::compute) + statistics("D2H Latency", runs, &Run::download);
  }
  return text + format("Total Host Walltime: {:.6g} s", seconds);
}

std::string times_as_json(std::span<const Run> runs) {
  Json entries = Json::array();
  for (const Run& run : runs) {
    const double computes = run.start + run.upload;
    const double downloads = computes + run.compute;
    entries.push_back({{"startEnqMs", run.enqueue_start},
                       {"endEnqMs", run.enqueue_start + run.enqueue},
                       {"startH2dMs", run.start},
                       {"endH2dMs", computes},
                       {"startComputeMs", computes},
                       {"endComputeMs", downloads},
                       {"startD2hMs", downloads},
                       {"endD2hMs", downloads + run.download},
                       {"h2dMs", run.upload},
                       {"computeMs", run.compute},
                       {"d2hMs", run.download},
                       {"latencyMs", run.latency()}});
  }
  return text_of(entries);
}

std::string kernel_profile(const Engine& engine, std::span<const double> times) {
  const double total = std::reduce(times.begin(), times.end());
  std::string text = format("=== Profile ===\n{:>10} {:>8}  {}\n", "Time(ms)", "Time(%)", "Kernel");
  for (const auto& [name, time] : timed_layers(engine, times))
    text += format("{:10.4f} {:8.1f}  {}\n", time, total == 0 ? 0 : 100 * time / total, name);
  return text + format("{:10.4f} {:8.1f}  Total", total, 100.0);
}

std::string profile_as_json(const Engine& engine, std::span<const double> times) {
  const double total = std::reduce(times.begin(), times.end());
  Json entries = Json::array({Json{{"count", 1}}});
  for (const auto& [name, time] : timed_layers(engine, times)) {
    entries.push_back({{"name", name},
                       {"timeMs", time},
                       {"averageMs", time},
                       {"medianMs", time},
                       {"percentage", total == 0 ? 0 : 100 * time / total}});
  }
  return text_of(entries);
}

std::string layer_list(const Engine& engine) {
  std::string text = "=== Layers ===";
  for (const Json& kernel : kernels_of(engine))
    text += format("\n{} ({})", layer_name(kernel), kernel["config"].get<std::string>());
  return text;
}

std::string layers_as_json(const Engine& engine) {
  Json layers = Json::array();
  for (const Json& kernel : kernels_of(engine))
    layers.push_back({{"Name", layer_name(kernel)}, {"LayerType", kernel["kind"]}, {"TacticName", kernel["config"]}});
  Json bindings = Json::array();
  for (const std::vector<TensorInfo>* ports : {&engine.inputs(), &engine.outputs()}) {
    for (const TensorInfo& port : *ports) bindings.push_back(port.name);
  }
  return text_of({{"Layers", layers}, {"Bindings", bindings}});
}

std::string profile_list(std::span<const Profile> profiles) {
  std::string text = "=== Optimization profiles ===";
  for (std::size_t i = 0; i < profiles.size(); ++i) {
    for (const auto& [name, range] : profiles[i]) {
      text += format("\nProfile {}, input {}: min {}, opt {}, max {}", i, name, join(range.min, "x"),
                     join(range.opt, "x"), join(range.max, "x"));
    }
  }
  return text;
}

std::string outputs_as_json(const Engine& engine, std::span<const Tensor> outputs) {
  Json entries = Json::array();
  for (const Tensor& tensor : outputs) {
    Json entry{{"name", engine.outputs()[entries.size()].name},
               {"dimensions", join(tensor.shape, "x")},
               {"values", Json::array()}};
    Json& values = entry["values"];
    for (std::int64_t i = 0, count = tensor.elements(); i < count; ++i) values.push_back(element_of(tensor, i));
    entries.push_back(std::move(entry));
  }
  return text_of(entries);
}

}  // namespace isobit::exec
