#include "engine/processor.hpp"

#include "engine/runner.hpp"
#include "schedule/schedule.hpp"

namespace isobit {
namespace engine {

Processor find_processor(const std::string& target, int ordinal) {
  // A forked child must not take the CPU, and so other bits, where its parent takes the GPU.
  if (target == "auto" || target == "cuda") cuda::expect_no_fork();
  if (target == "cpu" || (target == "auto" && ordinal == 0 && !gpu_architecture(ordinal))) return {};
  if (target != "auto" && target != "cuda") {
    const cuda::Target named = cuda::target_named(target);
    if (gpu_architecture(ordinal) != named.name()) return {named, nullptr};
  }
  const auto device = std::make_shared<const cuda::Device>(ordinal);
  return {device->target(), device};
}

canonical::Evaluator Host::evaluator() const {
  return [this](const ir::Graph& graph) {
    const std::unique_ptr<schedule::Backend> backend = cpu::create_backend(isa_, pool_, std::nullopt);
    auto plan = std::make_shared<const schedule::Plan>(
        schedule::make_plan(canonical::apply_arithmetic(graph, false), {cpu::traits_of(isa_)}));
    const CompiledPlan compiled(std::move(plan), *backend, {});
    return Runner(compiled, *backend).call({}, nullptr);
  };
}

}  // namespace engine

std::optional<std::string> gpu_architecture(int device) {
  try {
    return cuda::architecture_of(device);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace isobit
