// Quantises a float model. docs/quantisation.md has the rules.
#pragma once

#include <functional>
#include <map>

#include "canonical/canonical.hpp"
#include "canonical/quantised_builder.hpp"

namespace isobit::canonical {

/// Runs a graph as `quantise` gets it, with one output, on at most so many of the samples. Empty if there are none.
using SampleRunner = std::function<std::vector<Tensor>(ir::Graph, std::size_t most)>;

/// `graph` has its patterns recognised and its weights folded.
ir::Graph quantise(const ir::Graph& graph, const Types& types, const Evaluator& evaluate, const SampleRunner& run);

/// What the samples showed of a tensor's finite elements. The range holds 0.
struct Range {
  float lowest = 0, highest = 0;
  double squares = 0, count = 0;
};

/// Decides, for the nodes of one graph, what is quantised and how.
class Quantiser {
 public:
  /// Without samples, `run` is empty.
  Quantiser(const ir::Graph& graph, Quantize type, const SampleRunner& run);

  [[nodiscard]] const ir::Graph& graph() const { return graph_; }
  /// The products that it quantises.
  [[nodiscard]] const std::vector<ir::Id>& layers() const { return layers_; }
  [[nodiscard]] bool has_fixed_scale(ir::Id layer) const;
  /// The convolutions that it would quantise if samples gave their inputs a range.
  [[nodiscard]] int uncalibrated() const { return uncalibrated_; }

  /// Adds a node whose inputs are in the new graph, and which was node `old`.
  ir::Id add(ir::Builder& b, QuantisedBuilder& quantised, ir::Node node, ir::Id old) const;

 private:
  void find_layers(bool has_samples);
  void find_skips();
  void measure(const SampleRunner& run);
  [[nodiscard]] std::optional<ir::Id> channel_means(ir::Builder& b, ir::Id layer) const;
  [[nodiscard]] std::optional<Steps> steps_for(ir::Id x, bool is_symmetric) const;

  const ir::Graph& graph_;
  Quantize type_;
  std::vector<ir::Id> layers_;
  int uncalibrated_ = 0;
  /// The residual sums, and their operands that are read in 8 bits.
  std::multimap<ir::Id, int> skips_;
  std::map<ir::Id, Range> ranges_;
  /// By layer: the sum of each channel of its input, and then the number of their terms.
  std::map<ir::Id, std::vector<double>> channel_sums_;
};

/// A product's weights, as `type` rounds them.
ir::Id rounded_weights(ir::Builder& b, const ir::Node& product, ir::Id weights, Quantize type);

/// Copies a graph. `visit` gets each node's old and new id, and adds to the float32 vectors that make the one output.
ir::Graph with_summary(const ir::Graph& graph,
                       const std::function<void(ir::Builder&, ir::Id old, ir::Id id, std::vector<ir::Id>&)>& visit);
/// A vector of one element. `fn` is add, min or max.
ir::Id total_of(ir::Builder& b, ir::Fn fn, ir::Id x);

/// What the build tells of a quantised graph: its layers, its error, and the layers with the largest errors.
std::string describe_quantisation(const Quantiser& quantiser, const ir::Graph& quantised, Quantize type,
                                  const Evaluator& evaluate, const SampleRunner& run);

}  // namespace isobit::canonical
