#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "schedule/backend.hpp"

namespace isobit::engine {

/// The artifacts of one build or load. The cache is a folder of checksummed files, each written atomically, so that
/// processes can share it. A damaged entry counts as missing, and a folder that cannot be written costs only time.
class Cache : public schedule::Artifacts {
 public:
  /// `loaded` is what an engine file held. Without a folder, nothing is cached.
  Cache(std::optional<std::filesystem::path> folder, std::map<Hash, std::string> loaded);

  /// `chosen`, or else $ISOBIT_CACHE, or else the user's cache folder.
  static std::optional<std::filesystem::path> folder_for(const std::filesystem::path& chosen, bool enabled);

  [[nodiscard]] std::optional<std::string> kept(const Hash& key) const override;
  void keep(const Hash& key, const std::string& value) override { kept_[key] = value; }
  [[nodiscard]] std::optional<std::string> cached(const Hash& key) const override;
  void cache(const Hash& key, const std::string& value) override;

  /// Trims the folder to its limit, reports a failure to write, and returns what the engine is to keep.
  std::map<Hash, std::string> finish(const Observer& observer);

 private:
  [[nodiscard]] std::filesystem::path path_of(const Hash& key) const;
  void trim() const;

  std::optional<std::filesystem::path> folder_;
  std::map<Hash, std::string> loaded_, kept_;
  std::atomic<bool> written_{false};
  std::mutex failure_lock_;
  std::string failure_;
};

}  // namespace isobit::engine
