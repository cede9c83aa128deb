// Shape profiles: checking them against a model, narrowing its symbols to them, and checking inputs against them.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.hpp"
#include "isobit/isobit.hpp"
#include "schedule/plan.hpp"

namespace isobit::engine {

/// Bounds each symbol by what the profiles allow, and replaces it by a number where they allow only one.
ir::Graph narrow_to_profiles(const ir::Graph& graph, const std::vector<Profile>& profiles);

struct TypicalSizes {
  /// By symbol: the first profile's `opt`, or else a guess.
  Ints symbols;
  bool guessed = false;
  /// Whether the model accepts them.
  bool valid = true;
};
TypicalSizes typical_sizes(const schedule::Plan& plan, const std::vector<Profile>& profiles);

/// Throws unless one of the profiles, if there are any, takes all the inputs. They must have the right ranks.
void check_profiles(const schedule::Plan& plan, const std::vector<Profile>& profiles, std::span<const Tensor> inputs);

}  // namespace isobit::engine
