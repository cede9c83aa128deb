// Ranks are static, so a model in which one depends on its inputs' sizes has several graphs: its variants.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/model.hpp"

namespace isobit::ir {

/// The requirements with this message are a variant's guards. They use only the sizes of inputs, and a run takes the
/// first variant whose guards hold. Engine files store the text.
constexpr std::string_view kGuard = "the engine has no variant for these sizes, unless it is built with them in shapes";

bool guards_hold(std::span<const Requirement> requirements, std::span<const std::int64_t> symbols);
/// The same for inputs by name. One that is missing or has another rank is for the run to report.
bool guards_hold(const Graph& graph, const std::map<std::string, Tensor>& inputs);

/// The variant that a run on these inputs takes, or else the first.
const Graph& variant_for(const Model& model, const std::map<std::string, Tensor>& inputs);

/// Whether `variant` has the ports of `first`, apart from its outputs' shapes, and well-formed seeds.
bool fits_among_variants(const Graph& variant, const Graph& first);

/// A graph's inputs without the seeds.
std::span<const Port> visible_inputs(const Graph& graph);

/// The `graph` of a model or a module, and then its other `variants`.
template <class Owner>
auto graphs_of(Owner& owner) {
  std::vector<decltype(&owner.graph)> graphs{&owner.graph};
  for (auto& variant : owner.variants) graphs.push_back(&variant);
  return graphs;
}

}  // namespace isobit::ir
