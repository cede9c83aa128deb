#include "report.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/text.hpp"
#include "engine/state.hpp"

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

}  // namespace

std::string performance_summary(const Engine& engine, std::span<const Run> runs) {
  const double seconds = (runs.back().start + runs.back().latency() - runs.front().start) / 1000;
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
  for (const engine::ProfilePlan& each : engine.state().plans) {
    const schedule::Plan& plan = *each.compiled.plan;
    const std::span own = times.first(plan.kernels.size());
    times = times.subspan(own.size());
    if (total != 0 && std::reduce(own.begin(), own.end()) == 0) continue;  // Another profile ran.
    for (std::size_t step = 0; step < own.size(); ++step) {
      const schedule::Kernel& kernel = plan.kernels[step];
      const std::string nodes = join(kernel.origins, " + ", [&](int position) {
        const ir::Origin& origin = plan.origins[position];
        return origin.name.empty() ? origin.type : origin.name;
      });
      text += format("{:10.4f} {:8.1f}  {}: {}\n", own[step], total == 0 ? 0 : 100 * own[step] / total,
                     name_of(kernel.kind()), nodes);
    }
  }
  return text + format("{:10.4f} {:8.1f}  Total", total, 100.0);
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
