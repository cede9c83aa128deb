#include "engine/processor.hpp"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <map>
#include <mutex>

#include "base/text.hpp"
#include "engine/assemble.hpp"
#include "engine/runner.hpp"
#include "engine/tensor_core_probe.hpp"
#include "ir/tensor_cores.hpp"
#include "schedule/schedule.hpp"

namespace isobit {
namespace engine {
namespace {

/// Only Hopper's rule comes from measurements of extreme values. Any other GPU is probed, once in each process.
std::string deviation_of(const cuda::Device& device) {
  const cuda::Target& target = device.target();
  if (target.architecture == 90 || !target.has_tensor_cores() || !is_modelled(target.name())) return "";
  static std::mutex lock;
  static auto* const known = new std::map<int, std::string>;  // Another thread may still build at exit.
  const std::scoped_lock guard(lock);
  if (!known->contains(device.ordinal())) {
    const ProbeResult probe = probe_tensor_cores(device);
    (*known)[device.ordinal()] = probe.differing == 0 ? "" : probe.digest;
  }
  return known->at(device.ordinal());
}

}  // namespace

int architecture_of(std::string_view arithmetic) {
  int number = 0;
  if (arithmetic.starts_with("sm_")) std::from_chars(arithmetic.begin() + 3, arithmetic.end(), number);
  return number;
}

bool is_modelled(std::string_view arithmetic) {
  return std::ranges::any_of(ir::kModelledArchitectures,
                             [&](int number) { return arithmetic == format("sm_{}", number); });
}

std::string Processor::own_arithmetic() const {
  if (!target || !target->has_tensor_cores()) return std::string(kIeee);
  return deviation.empty() ? name() : format("{}-{}", name(), deviation);
}

bool Processor::can_follow(std::string_view arithmetic, bool with_float8) const {
  if (arithmetic == kIeee || arithmetic == own_arithmetic()) return true;
  if (!target || !is_modelled(arithmetic)) return is_modelled(arithmetic);
  const int wanted = architecture_of(arithmetic), own = target->architecture;
  const auto agrees = [&](DType dtype) {
    return ir::tensor_core_rule(wanted, dtype) == ir::tensor_core_rule(own, dtype);
  };
  return is_modelled(own_arithmetic()) &&
         std::ranges::all_of(std::array{DType::f16, DType::bf16, DType::f32}, agrees) &&
         ir::has_hopper_exp2(wanted) == ir::has_hopper_exp2(own) && !(with_float8 && ir::multiplies_float8(wanted));
}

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
  return {device->target(), device, "", deviation_of(*device)};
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
        schedule::make_plan(canonical::apply_arithmetic(graph, {}), {cpu::traits_of(isa_)}));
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
