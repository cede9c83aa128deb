// The processors of a build: the one that the engine is for, and the host, which computes constants.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/thread_pool.hpp"
#include "canonical/canonical.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace isobit::engine {

constexpr std::string_view kIeee = "ieee";

/// The architecture whose tensor cores an arithmetic names, as 10 * major + minor; or 0.
int architecture_of(std::string_view arithmetic);
/// Whether the CPU can follow a GPU's arithmetic.
bool is_modelled(std::string_view arithmetic);

/// Neither `target` nor `device` is set for the CPU.
struct Processor {
  std::optional<cuda::Target> target;
  std::shared_ptr<const cuda::Device> device;
  /// Why the machine's GPU cannot be used, if it has one that cannot.
  std::string obstacle{};
  /// If the GPU's tensor cores differ from their rule, a digest of what they gave instead.
  std::string deviation{};

  [[nodiscard]] std::string name() const { return target ? target->name() : "cpu"; }
  /// For the end of an error's message.
  [[nodiscard]] std::string obstacle_note() const {
    if (!deviation.empty()) return " This GPU's tensor cores differ from isobit's rule for them: see `isobit doctor`.";
    return obstacle.empty() ? "" : " The GPU is not used, because " + obstacle;
  }
  [[nodiscard]] std::string own_arithmetic() const;
  /// Architectures that agree on other types may differ in float8.
  [[nodiscard]] bool can_follow(std::string_view arithmetic, bool with_float8 = false) const;
};

/// "auto" gives the CPU where there is no usable GPU.
Processor find_processor(const std::string& target, int ordinal);
/// Warns if "auto" has passed over a GPU, on standard error if nobody observes. `more` is added to that warning, or
/// else is one by itself.
void warn_of_cpu(const Processor& processor, const Observer& observer, const std::string& more = {});

/// The threads and the CPU code of one build or load. While it lives, its thread rounds as IEEE arithmetic does.
class Host {
 public:
  explicit Host(int threads) : isa_(cpu::select_isa()), pool_(std::make_shared<ThreadPool>(threads)) {}

  [[nodiscard]] const cpu::Isa& isa() const { return isa_; }
  [[nodiscard]] const std::shared_ptr<ThreadPool>& pool() const { return pool_; }
  [[nodiscard]] const Dump& dump() const { return dump_; }
  /// Computes constants on the CPU back end.
  [[nodiscard]] canonical::Evaluator evaluator() const;

 private:
  const cpu::Isa& isa_;
  std::shared_ptr<ThreadPool> pool_;
  Dump dump_ = Dump::from_environment();
  IeeeMode mode_;
};

}  // namespace isobit::engine
