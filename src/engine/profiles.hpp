// Shape profiles: checking them against a model, narrowing its symbols to them, and choosing one for some inputs.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.hpp"
#include "isobit/isobit.hpp"
#include "schedule/plan.hpp"

namespace isobit::engine {

/// Bounds each symbol by what the profiles allow, and replaces it by a number where they allow only one.
ir::Graph narrow_to_profiles(const ir::Graph& graph, const std::vector<Profile>& profiles);

/// Whether each profile names inputs of the graph, and gives them sizes that their declarations allow.
bool declares(const ir::Graph& graph, const std::vector<Profile>& profiles);
/// False if the profile has no shapes for which a variant is meant.
bool guards_may_hold(const ir::Graph& variant, const Profile& profile);

struct TypicalSizes {
  /// By symbol: the profile's `opt`, or else a guess.
  Ints symbols;
  bool guessed = false;
  /// Whether the model accepts them.
  bool valid = true;
};
TypicalSizes typical_sizes(const schedule::Plan& plan, const Profile& profile);

/// The symbols of a counted loop's body, from those of the plan around it. Empty if these are, or if the body refuses
/// them.
Ints typical_symbols_in(const schedule::Control& loop, std::span<const std::int64_t> outer);

/// Of the profiles that take all the inputs, the one whose `opt` is nearest; 0 if there are no profiles. Throws if none
/// takes them. They must have the right ranks.
std::size_t choose_profile(const schedule::Plan& plan, const std::vector<Profile>& profiles,
                           std::span<const Tensor> inputs);

}  // namespace isobit::engine
