#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "engine/cache_folder.hpp"
#include "schedule/backend.hpp"

namespace isobit::engine {

/// The compiled kernels and tuning results of one build or load. Each entry in the cache has a checksum. A damaged one
/// counts as missing, and a folder that cannot be written costs only time.
class Cache : public schedule::Artifacts {
 public:
  /// `loaded` is what an engine file held. Without a folder, nothing is cached.
  Cache(const std::optional<std::filesystem::path>& folder, std::map<Hash, std::string> loaded);

  [[nodiscard]] std::optional<std::string> kept(const Hash& key) const override;
  [[nodiscard]] bool mentions(const std::string& value) const override;
  void keep(const Hash& key, const std::string& value) override { kept_[key] = value; }
  [[nodiscard]] std::optional<std::string> cached(const Hash& key) const override;
  void cache(const Hash& key, const std::string& value) override;

  /// Trims the folder to its limit, reports a failure to write, and returns what the engine is to keep.
  std::map<Hash, std::string> finish(const Observer& observer);

 private:
  std::optional<Shelf> shelf_;
  std::map<Hash, std::string> loaded_, kept_;
  std::atomic<bool> written_{false};
  std::mutex failure_lock_;
  std::string failure_;
};

}  // namespace isobit::engine
