// Measures the error that quantising causes, in all and layer by layer.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "canonical/quantiser.hpp"
#include "ops/layout.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Graph;
using ir::Id;
using ops::Value;

/// Each is run several times, and a few show the error well enough.
constexpr std::size_t kMostSamples = 4;
constexpr std::size_t kMostBlamed = 5;

/// Sums of squares.
struct Deviation {
  double error = 0, signal = 0;

  [[nodiscard]] double percent() const { return error == 0 ? 0 : 100 * std::sqrt(error / signal); }
};

std::vector<Id> squares_of(Value exact, Value rounded) {
  const auto total = [](Value x) { return total_of(x.builder(), Fn::add, (x * x).id()); };
  return {total(widen(rounded) - widen(exact)), total(widen(exact))};
}

/// Of each layer's result, when only that layer is quantised.
std::vector<Deviation> result_deviations(const Quantiser& quantiser, const SampleRunner& run) {
  std::optional<QuantisedBuilder> quantised;
  const auto compare = [&](Builder& b, Id old, Id id, std::vector<Id>& parts) {
    if (!std::ranges::binary_search(quantiser.layers(), old)) return;
    if (!quantised) quantised.emplace(b);
    std::ranges::copy(squares_of({b, id}, {b, quantiser.add(b, *quantised, b[id], old)}), std::back_inserter(parts));
  };
  std::vector<Deviation> deviations(quantiser.layers().size());
  for (const Tensor& totals : run(with_summary(quantiser.graph(), compare), kMostSamples)) {
    for (std::size_t i = 0; i < deviations.size(); ++i) {
      deviations[i].error += totals.as<float>()[2 * i];
      deviations[i].signal += totals.as<float>()[2 * i + 1];
    }
  }
  return deviations;
}

/// Of some columns of each matmul's weights, spread evenly.
std::vector<Deviation> weight_deviations(const Quantiser& quantiser, Quantize type, const Evaluator& evaluate) {
  constexpr std::int64_t kColumns = 64;
  std::vector<Deviation> deviations;
  const auto compare = [&](Builder& b, Id old, Id id, std::vector<Id>& parts) {
    if (!std::ranges::binary_search(quantiser.layers(), old)) return;
    Deviation& deviation = deviations.emplace_back();
    const Value all(b, b[id].inputs[1]);
    const std::int64_t step = std::max<std::int64_t>(all.size(1).bounds().low / kColumns, 1);
    const Value some = narrow(all, 1, 0, floordiv(all.size(1), step), step);
    parts = squares_of(some, some.sibling(rounded_weights(b, b[id], some.id(), type)));
    const Graph formula = b.extract(parts);
    const auto is_fixed = [](const ir::Node& node) { return static_sizes(node.shape) && static_sizes(node.exprs); };
    if (!std::ranges::all_of(formula.nodes, is_fixed)) return;
    const std::vector<Tensor> totals = evaluate(lower_normalisations(formula));
    deviation = {real_at(totals[0], 0), real_at(totals[1], 0)};
  };
  with_summary(quantiser.graph(), compare);
  return deviations;
}

/// Of the first output that is a float.
std::string output_error(const Graph& exact, const Graph& quantised, const SampleRunner& run) {
  const auto port = std::ranges::find_if(exact.outputs, [&](const ir::Port& p) { return is_float(exact[p.id].dtype); });
  if (port == exact.outputs.end()) return "";
  const auto results = [&](Graph graph) {
    graph.outputs = {graph.outputs[port - exact.outputs.begin()]};
    return run(ir::without_dead_nodes(std::move(graph)), kMostSamples);
  };
  const std::vector<Tensor> wanted = results(exact), found = results(quantised);
  Deviation deviation;
  for (std::size_t sample = 0; sample < wanted.size(); ++sample) {
    if (wanted[sample].shape != found[sample].shape)
      return format(" On sample {}, the output '{}' changes its shape.", sample, port->name);
    for (std::int64_t i = 0, count = wanted[sample].elements(); i < count; ++i) {
      const double x = real_at(wanted[sample], i), error = real_at(found[sample], i) - x;
      if (std::isfinite(x)) deviation = {deviation.error + error * error, deviation.signal + x * x};
    }
  }
  return format(" On {} of the samples, the output '{}' has a relative L2 error of {:.3g}%.", wanted.size(), port->name,
                deviation.percent());
}

std::string blame(const Quantiser& quantiser, const std::vector<Deviation>& deviations) {
  std::vector<std::pair<double, std::string>> layers;
  for (std::size_t i = 0; i < deviations.size(); ++i) {
    const int origin = quantiser.graph()[quantiser.layers()[i]].origin;
    const double percent = deviations[i].percent();
    layers.emplace_back(std::isnan(percent) ? ops::kInfinity : percent,
                        origin < 0 ? "" : quantiser.graph().origins[origin].name);
  }
  std::ranges::sort(layers, std::greater<>());
  layers.resize(std::min(layers.size(), kMostBlamed));
  return join(layers, ", ", [](const auto& layer) { return format("'{}' {:.3g}%", layer.second, layer.first); });
}

}  // namespace

std::string describe_quantisation(const Quantiser& quantiser, const Graph& quantised, Quantize type,
                                  const Evaluator& evaluate, const SampleRunner& run) {
  const std::vector<Id>& layers = quantiser.layers();
  const auto fixed = std::ranges::count_if(layers, [&](Id layer) { return quantiser.has_fixed_scale(layer); });
  std::string text = format("Quantised {} layers", layers.size());
  text += type == Quantize::int4
              ? "' weights."
              : format(": {} with a fixed scale, and {} with one for each row.", fixed, std::ssize(layers) - fixed);
  if (quantiser.uncalibrated() > 0) {
    text += format(" Without {}, {} convolutions stay as they are.", run ? "a range in the samples" : "calibrate",
                   quantiser.uncalibrated());
  }
  if (run) {
    text += output_error(quantiser.graph(), quantised, run) + " The layers whose own results change most are " +
            blame(quantiser, result_deviations(quantiser, run));
  } else {
    text += " Pass calibrate to learn the error of the outputs. The layers whose weights change most are " +
            blame(quantiser, weight_deviations(quantiser, type, evaluate));
  }
  return text + ". keep_fp32 exempts a layer.";
}

}  // namespace isobit::canonical
