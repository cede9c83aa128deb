#include "engine/packer.hpp"

#include <algorithm>
#include <mutex>

namespace isobit::engine {
namespace {

/// Each such tensor is an allocation of its own, which the driver rounds up to 2 MiB.
constexpr std::size_t kLeastMovedBytes = 8 << 20;

/// Moving a narrow NaN may change its bits.
bool can_be_unpacked(const Tensor& tensor) {
  if (!is_half(tensor.dtype)) return tensor.dtype != kFloat8;
  std::int16_t largest = 0;
  for (const std::uint16_t bits : std::span(tensor.as<std::uint16_t>(), tensor.elements()))
    largest = std::max(largest, static_cast<std::int16_t>(bits & 0x7fffU));
  return largest <= (tensor.dtype == DType::f16 ? 0x7c00 : 0x7f80);
}

/// The constants that are alive in this process, by their GPU or kHost, and the hash of their bytes.
class Registry {
 public:
  static constexpr int kHost = -1;

  static Registry& instance() {
    static Registry registry;
    return registry;
  }

  /// Gives `tensor` the memory of an equal one, if there is one.
  bool find(int device, const Hash& hash, Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    const auto entry = entries_.find({device, hash});
    const std::shared_ptr<void> memory = entry == entries_.end() ? nullptr : entry->second.lock();
    if (memory)
      tensor = {memory.get(), tensor.dtype, tensor.shape, device == kHost ? Memory::host : Memory::cuda, memory};
    return memory != nullptr;
  }

  void add(int device, const Hash& hash, const Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    entries_[{device, hash}] = std::shared_ptr<void>(tensor.owner, tensor.data);
  }

  void forget_dead() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int, Hash>, std::weak_ptr<void>> entries_;
};

}  // namespace

Packer::Packer(canonical::Evaluator evaluate, const schedule::Backend& backend, std::optional<int> device,
               Weights& weights, bool has_several_plans)
    : evaluate_(std::move(evaluate)),
      backend_(backend),
      device_(device),
      weights_(weights),
      remembers_(has_several_plans) {
  Registry::instance().forget_dead();
}

void Packer::share(ir::Graph& graph) {
  for (ir::Node& node : graph.nodes) {
    if (node.op == ir::Op::constant && !Registry::instance().find(Registry::kHost, node.data_hash, node.data))
      Registry::instance().add(Registry::kHost, node.data_hash, node.data);
  }
}

bool Packer::moves(const Tensor& value) const {
  return device_ && value.memory == Memory::host && value.bytes() >= kLeastMovedBytes;
}

Tensor Packer::place(const Tensor& value, bool on_device) const {
  const int device = on_device ? device_.value_or(Registry::kHost) : Registry::kHost;
  const Hash hash = hash_bytes(value.data, value.bytes());
  Tensor placed = value;
  if (Registry::instance().find(device, hash, placed)) return placed;
  if (on_device) {
    const Tensor memory = backend_.allocate_lasting(static_cast<std::int64_t>(value.bytes()));
    backend_.copy(memory.data, value.data, value.bytes(), nullptr);
    backend_.synchronize(nullptr);
    placed = {memory.data, value.dtype, value.shape, memory.memory, memory.owner};
  }
  Registry::instance().add(device, hash, placed);
  return placed;
}

void Packer::place_rest(schedule::Plan& plan) const {
  for (schedule::Buffer& buffer : plan.buffers) {
    if (buffer.kind == schedule::Buffer::Kind::constant && moves(buffer.data)) buffer.data = place(buffer.data, true);
  }
}

std::vector<Tensor> Packer::pack(const ir::Graph& packing, bool are_final) {
  const std::pair key{remembers_ ? canonical::structural_hash(packing, packing.outputs.size()) : Hash(), are_final};
  if (const auto known = results_.find(key); known != results_.end()) return known->second;
  std::vector<Tensor> values = evaluate_(with_host_constants(packing, backend_));
  std::vector<std::optional<Tensor>> lasting(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Tensor placed = place(values[i], are_final && moves(values[i]));
    if (placed.memory == backend_.memory() && can_be_unpacked(values[i])) lasting[i] = placed;
    values[i] = placed;
  }
  weights_.learn(packing, lasting);
  if (remembers_) results_.emplace(key, values);
  return values;
}

ir::Graph with_host_constants(ir::Graph graph, const schedule::Backend& backend) {
  for (ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::constant || node.data.memory == Memory::host) continue;
    const Tensor copy = Tensor::allocate(node.dtype, node.data.shape);
    backend.copy(copy.data, node.data.data, copy.bytes(), nullptr);
    backend.synchronize(nullptr);
    node.data = copy;
  }
  return graph;
}

}  // namespace isobit::engine
