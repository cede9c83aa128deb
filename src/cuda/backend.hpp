#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "base/dump.hpp"
#include "base/thread_pool.hpp"
#include "cuda/device.hpp"
#include "cuda/variant.hpp"
#include "schedule/backend.hpp"
#include "schedule/traits.hpp"

namespace isobit::cuda {

struct Options {
  Target target;
  /// Null to compile for a GPU that is not here. Nothing is then tuned, and nothing can run.
  std::shared_ptr<const Device> device;
  Tune tune;
  std::optional<std::uint64_t> seed;
  bool may_compile;
  std::vector<std::filesystem::path> nvrtc;
  /// These four are used only during Backend::compile.
  schedule::Artifacts* artifacts;
  ThreadPool* pool;
  const Observer* observer;
  const Dump* dump;
};

constexpr schedule::Traits kTraits{.tensor_cores = true,
                                   .panel_width = kPanelWidth,
                                   .aligns_heads = true,
                                   .works_in_stages = true,
                                   .indexed_stores = true,
                                   .strided_scores = true};

std::unique_ptr<schedule::Backend> create_backend(Options options);

}  // namespace isobit::cuda
