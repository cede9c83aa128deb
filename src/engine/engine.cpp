#include "base/file.hpp"
#include "engine/state.hpp"

namespace isobit {

Engine::Engine(std::shared_ptr<const State> state) : state_(std::move(state)) {}

const std::vector<TensorInfo>& Engine::inputs() const { return state_->inputs; }
const std::vector<TensorInfo>& Engine::outputs() const { return state_->outputs; }
const std::string& Engine::target() const { return state_->target; }
const std::string& Engine::arithmetic() const { return state_->module.arithmetic; }
const std::string& Engine::fingerprint() const { return state_->fingerprint; }

void Engine::save(const std::filesystem::path& path) const {
  write_atomically(path, engine::Encoded(state_->module).pieces(), Durability::power_loss);
}

std::string Engine::serialize() const {
  const engine::Encoded encoded(state_->module);
  std::string bytes;
  for (const std::string_view piece : encoded.pieces()) bytes += piece;
  return bytes;
}

std::string_view version() { return ISOBIT_VERSION; }

}  // namespace isobit
