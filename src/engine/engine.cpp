#include <algorithm>

#include "base/file.hpp"
#include "engine/packer.hpp"
#include "engine/processor.hpp"
#include "engine/state.hpp"
#include "engine/state_tensor.hpp"
#include "ir/variants.hpp"

namespace isobit {

std::vector<ir::Graph> Engine::State::canonical_graphs() const {
  const engine::Host host(1);
  const auto unpack = [&](const ir::Graph& views) {
    return host.evaluator()(engine::with_host_constants(views, *backend));
  };
  std::vector<ir::Graph> graphs;
  for (const ir::Graph* graph : ir::graphs_of(module)) graphs.push_back(weights.restore(*graph, unpack));
  return graphs;
}

std::int64_t Engine::State::reserved_bytes() const {
  std::int64_t bytes = 0;
  for (const engine::ProfilePlan& plan : plans) {
    if (const auto& layout = plan.compiled.segments[0].at_bounds) bytes = std::max(bytes, layout->bytes);
  }
  return bytes;
}

bool Engine::State::updates_in_place(schedule::StatePair pair) const {
  return std::ranges::all_of(
      plans, [&](const engine::ProfilePlan& plan) { return engine::updates_in_place(*plan.compiled.plan, pair); });
}

Engine::Engine(std::shared_ptr<const State> state) : state_(std::move(state)) {}

const std::vector<TensorInfo>& Engine::inputs() const { return state_->free_inputs; }
const std::vector<TensorInfo>& Engine::outputs() const { return state_->free_outputs; }
const std::vector<TensorInfo>& Engine::states() const { return state_->states; }
const std::string& Engine::target() const { return state_->target; }
const std::string& Engine::arithmetic() const { return state_->module.settings.arithmetic; }
const std::string& Engine::fingerprint() const { return state_->fingerprint; }
const std::vector<PluginInfo>& Engine::plugins() const { return state_->plugins; }

void Engine::save(const std::filesystem::path& path) const {
  const std::vector<ir::Graph> graphs = state_->canonical_graphs();
  write_atomically(path, engine::Encoded(state_->module, graphs).pieces(), Durability::power_loss);
}

std::string Engine::serialize() const {
  const std::vector<ir::Graph> graphs = state_->canonical_graphs();
  const engine::Encoded encoded(state_->module, graphs);
  std::string bytes;
  bytes.reserve(encoded.size());
  for (const std::string_view piece : encoded.pieces()) bytes += piece;
  return bytes;
}

std::string_view version() { return ISOBIT_VERSION; }

}  // namespace isobit
