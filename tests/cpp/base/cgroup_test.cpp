#include "base/cgroup.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <string>

namespace isobit {
namespace {

namespace fs = std::filesystem;

/// `files` lie under sys/fs/cgroup.
std::optional<std::int64_t> quota_given(const std::string& memberships,
                                        const std::map<std::string, std::string>& files) {
  const fs::path root = fs::path(testing::TempDir()) / ("isobit-cgroup-" + std::to_string(getpid()));
  const auto write = [](const fs::path& path, const std::string& text) {
    fs::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write(root / "proc/self/cgroup", memberships);
  for (const auto& [name, text] : files) write(root / "sys/fs/cgroup" / name, text);
  const std::optional<std::int64_t> quota = cpu_quota(root);
  fs::remove_all(root);
  return quota;
}

TEST(CpuQuota, IsRoundedUp) { EXPECT_EQ(quota_given("0::/", {{"cpu.max", "250000 100000"}}), 3); }

TEST(CpuQuota, IsTheLeastOnTheWayToTheTop) {
  EXPECT_EQ(quota_given("0::/a/b/c", {{"a/cpu.max", "200000 100000"},
                                      {"a/b/cpu.max", "400000 100000"},
                                      {"a/b/c/cpu.max", "max 100000"},
                                      {"other/cpu.max", "100000 100000"}}),
            2);
}

TEST(CpuQuota, IsFoundInAVersion1Container) {
  EXPECT_EQ(quota_given("5:cpuset:/x\n4:cpu,cpuacct:/docker/1f2e\n0::/", {{"cpu/cpu.cfs_quota_us", "400000"},
                                                                          {"cpu/cpu.cfs_period_us", "100000"},
                                                                          {"cpu/x/cpu.cfs_quota_us", "100000"},
                                                                          {"cpu/x/cpu.cfs_period_us", "100000"}}),
            4);
}

TEST(CpuQuota, MayBeAbsent) {
  EXPECT_EQ(quota_given("0::/", {{"cpu.max", "max 100000"}}), std::nullopt);
  EXPECT_EQ(quota_given("1:cpu:/", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}),
            std::nullopt);
  EXPECT_EQ(cpu_quota("/no/such/folder"), std::nullopt);
}

}  // namespace
}  // namespace isobit
