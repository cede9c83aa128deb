#include "engine/calibrate.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/text.hpp"
#include "engine/assemble.hpp"

namespace isobit::engine {
namespace {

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

bool shows_a_range(const Sample& sample) {
  return sample.empty() || std::ranges::any_of(std::views::values(sample), [](const Tensor& x) {
           const auto is_telling = [&](std::int64_t i) { return std::isnormal(real_at(x, i)); };
           return std::ranges::any_of(std::views::iota(std::int64_t{0}, x.elements()), is_telling);
         });
}

/// On the CPU, whose float32 results are those of every target.
std::vector<Tensor> run_samples(ir::Graph graph, const Host& host, const BuildOptions& options, std::size_t most) {
  const Engine engine = assemble_on_cpu(std::move(graph), kIeee, host, options.plugins);
  Context context = engine.create_context();
  std::vector<Tensor> results;
  const auto total = static_cast<int>(std::min(options.calibrate.size(), most));
  for (int done = 0; done < total; ++done) {
    if (options.observer.progress) options.observer.progress("calibrating", done, total);
    try {
      results.push_back(run_sample(engine, context, options.calibrate[done]));
    } catch (const Error& error) {
      fail("calibrate, sample {}: {}", done, error.what());
    }
  }
  // Biases alone would give the later layers ranges, and real inputs would saturate those.
  const bool fixes_scales = options.quantize == Quantize::int8 || options.quantize == Quantize::fp8;
  if (fixes_scales && std::ranges::none_of(options.calibrate, shows_a_range))
    fail("the samples of calibrate are empty, or hold only zeros, NaN and infinities. Pass typical inputs.");
  if (options.observer.progress) options.observer.progress("calibrating", total, total);
  return results;
}

}  // namespace

ir::Graph canonicalise_with_samples(ir::Graph graph, const canonical::Types& types, const Host& host,
                                    const BuildOptions& options) {
  std::map<std::string, float> kept;
  const canonical::Calibration calibration{
      .run = [&](ir::Graph measuring,
                 std::size_t most) { return run_samples(std::move(measuring), host, options, most); },
      .on_kept =
          [&](const ir::Origin& origin, float peak) {
            float& largest = kept[format("'{}' ({})", origin.name, origin.type)];
            largest = std::max(largest, peak);
          }};
  graph = canonical::canonicalise(std::move(graph), types, host.evaluator(), &calibration, host.dump());
  if (!canonical::narrows_floats(types.precision)) return graph;
  const std::string nodes =
      join(kept, ", ", [](const auto& node) { return format("{} reaches {:.3g}", node.first, node.second); });
  types.report(kept.empty() ? "Calibration keeps no more nodes in float32."
                            : format("Calibration keeps in float32: {}.", nodes));
  return graph;
}

}  // namespace isobit::engine
