#include "base/cgroup.hpp"

#include <fstream>
#include <string>

namespace isobit {
namespace {

namespace fs = std::filesystem;

/// Without a limit, v2 says "max" and v1 says -1.
std::optional<std::int64_t> quota_of(const fs::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return (quota - 1) / period + 1;
}

}  // namespace

std::optional<std::int64_t> cpu_quota(const fs::path& root) {
  std::optional<std::int64_t> least;
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string name;
  while (std::getline(std::getline(std::getline(memberships, number, ':'), controllers, ':'), name)) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && (',' + controllers + ',').find(",cpu,") == std::string::npos) continue;
    const fs::path mount = root / "sys/fs/cgroup" / (is_v2 ? "" : "cpu");
    // A container may see the host's name for its group, and yet have that group mounted as the top.
    for (fs::path group = fs::path(name).relative_path();; group = group.parent_path()) {
      const std::optional<std::int64_t> quota = quota_of(mount / group);
      if (quota && (!least || *quota < *least)) least = quota;
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace isobit
