#pragma once

#include <memory>
#include <optional>

#include "engine/engine_file.hpp"
#include "engine/profiles.hpp"
#include "engine/runner.hpp"
#include "engine/weights.hpp"

namespace isobit {

struct Engine::State {
  /// Its graph lacks the elements of large constants, which `weights` has.
  engine::Module module;
  engine::Weights weights{};
  /// Without the observer. It keeps the plugins alive.
  LoadOptions opened_with{};
  std::vector<PluginInfo> plugins{};
  std::string target{}, fingerprint{};
  std::vector<TensorInfo> inputs{}, outputs{};
  engine::TypicalSizes typical{};
  std::unique_ptr<schedule::Backend> backend{};
  std::unique_ptr<engine::CompiledPlan> compiled{};

  [[nodiscard]] const schedule::Plan& plan() const { return *compiled->plan; }
  /// The module's graph with all its constants. It may have to unpack them.
  [[nodiscard]] ir::Graph canonical_graph() const;
};

}  // namespace isobit
