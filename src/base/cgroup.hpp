#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace isobit {

/// The least CPU quota of this process's control group and of those above it, under cgroup v1 or v2, in cores rounded
/// up. `root` is where proc and sys are.
std::optional<std::int64_t> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace isobit
