#pragma once

#include <memory>
#include <optional>

#include "engine/engine_file.hpp"
#include "engine/profiles.hpp"
#include "engine/runner.hpp"
#include "engine/weights.hpp"

namespace isobit {
namespace engine {

struct ProfilePlan {
  TypicalSizes typical;
  CompiledPlan compiled;
  std::size_t profile = 0;
  /// Its graph's position in ir::graphs_of(module).
  std::size_t variant = 0;
};

}  // namespace engine

struct Engine::State {
  /// Its graph lacks the elements of large constants, which `weights` has.
  engine::Module module;
  engine::Weights weights{};
  /// Without the observer. It keeps the plugins alive.
  LoadOptions opened_with{};
  std::vector<PluginInfo> plugins{};
  std::string target{}, fingerprint{};
  std::vector<TensorInfo> inputs{}, outputs{};
  /// In the order of their inputs.
  std::vector<schedule::StatePair> state_pairs{};
  /// The ports as callers see them: without the pairs, and those apart.
  std::vector<TensorInfo> free_inputs{}, free_outputs{}, states{};
  /// The ports and the symbols, with sizes that hold for every profile. It has no kernels and no seeds, and the outputs
  /// of the first variant.
  schedule::Plan interface{};
  /// For the error of an engine that cannot run here.
  std::string obstacle_note{};
  std::unique_ptr<schedule::Backend> backend{};
  /// One for each variant and profile that go together. Without profiles, one for each variant.
  std::vector<engine::ProfilePlan> plans{};
  /// Of the plans' constants, each counted once.
  std::size_t weight_bytes = 0;

  /// The bytes of the largest arena that is laid out at a profile's bounds.
  [[nodiscard]] std::int64_t reserved_bytes() const;
  /// Whether every plan writes only what changes of this state.
  [[nodiscard]] bool updates_in_place(schedule::StatePair pair) const;
  /// The module's graphs with all their constants. It may have to unpack them.
  [[nodiscard]] std::vector<ir::Graph> canonical_graphs() const;
};

}  // namespace isobit
