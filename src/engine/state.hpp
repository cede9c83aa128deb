#pragma once

#include <memory>
#include <optional>

#include "engine/engine_file.hpp"
#include "engine/profiles.hpp"
#include "engine/runner.hpp"

namespace isobit {

struct Engine::State {
  engine::Module module;
  std::string target{}, fingerprint{};
  std::vector<TensorInfo> inputs{}, outputs{};
  engine::TypicalSizes typical{};
  std::unique_ptr<schedule::Backend> backend{};
  std::unique_ptr<engine::CompiledPlan> compiled{};

  [[nodiscard]] const schedule::Plan& plan() const { return *compiled->plan; }
};

}  // namespace isobit
