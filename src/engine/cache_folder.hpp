// The cache on disk. docs/cache.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "base/hash.hpp"

namespace isobit::engine {

/// `chosen`, or else $ISOBIT_CACHE, or else the user's cache folder.
std::optional<std::filesystem::path> cache_folder(const std::filesystem::path& chosen, bool enabled);

/// The entries of one kind in a cache folder: a file for each key. Each is written atomically, and nothing is locked,
/// so that any number of processes can share the folder and any of them can be killed.
class Shelf {
 public:
  Shelf(std::filesystem::path folder, std::string_view extension, std::uint64_t most_bytes)
      : folder_(std::move(folder)), extension_(extension), most_bytes_(most_bytes) {}

  [[nodiscard]] std::uint64_t most_bytes() const { return most_bytes_; }
  [[nodiscard]] std::filesystem::path path_of(const Hash& key) const;
  /// Whether the entry exists. If so, it becomes the most recently used.
  [[nodiscard]] bool use(const Hash& key) const;
  /// Throws Error if it cannot.
  void write(const Hash& key, std::span<const std::string_view> pieces) const;
  /// Removes the least recently used entries until `room` more bytes fit, and the drafts of writers that died.
  void trim(std::uint64_t room = 0) const;

 private:
  std::filesystem::path folder_;
  std::string_view extension_;
  std::uint64_t most_bytes_;
};

}  // namespace isobit::engine
