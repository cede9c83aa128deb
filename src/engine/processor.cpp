#include "engine/processor.hpp"

#include <cstdio>

#include "base/text.hpp"
#include "engine/assemble.hpp"
#include "engine/runner.hpp"
#include "schedule/schedule.hpp"

namespace isobit {
namespace engine {

Processor find_processor(const std::string& target, int ordinal) {
  if (target == "cpu") return {};
  std::optional<cuda::Target> named;
  if (target == "auto" || target == "cuda") {
    // A forked child must not take the CPU, and so other bits, where its parent takes the GPU.
    cuda::expect_no_fork();
  } else {
    named = cuda::target_named(target);
  }
  try {
    const std::string architecture = cuda::architecture_of(ordinal);
    if (named && named->name() != architecture) return {named, nullptr};
  } catch (const Error& error) {
    const bool is_absent = dynamic_cast<const cuda::NoGpu*>(&error) != nullptr;
    if (target == "cuda" || (target == "auto" && is_absent && ordinal != 0))
      fail(R"({} To work without a GPU, pass target="cpu"; target="sm_90" builds for one.)", error.what());
    return {named, nullptr, is_absent ? "" : error.what()};
  }
  const auto device = std::make_shared<const cuda::Device>(ordinal);
  return {device->target(), device};
}

void warn_of_cpu(const Processor& processor, const Observer& observer, const std::string& more) {
  if (processor.target || processor.obstacle.empty()) {
    if (!more.empty()) tell(observer, Severity::warning, more);
    return;
  }
  const std::string text = format(R"(The engine runs on the CPU, because {} target="cpu" gives no such warning.{}{})",
                                  processor.obstacle, more.empty() ? "" : " Also, ", more);
  if (!observer.message) std::fputs(format("isobit: {}\n", text).c_str(), stderr);
  tell(observer, Severity::warning, text);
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
