#include "engine/cache.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/file.hpp"
#include "base/text.hpp"

namespace isobit::engine {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kMostBytes = std::uintmax_t{1} << 30;
constexpr std::string_view kExtension = ".isobit-cache";

/// It covers the key, so that an entry under the wrong name is damaged too.
std::string checksum(const Hash& key, std::string_view value) {
  return hash_text(key.hex() + hash_text(value).hex()).hex();
}

fs::path variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets variables
  return value == nullptr ? "" : value;
}

}  // namespace

Cache::Cache(std::optional<fs::path> folder, std::map<Hash, std::string> loaded)
    : folder_(std::move(folder)), loaded_(std::move(loaded)) {}

std::optional<fs::path> Cache::folder_for(const fs::path& chosen, bool enabled) {
  if (!enabled) return std::nullopt;
  if (!chosen.empty()) return chosen;
  if (fs::path named = variable("ISOBIT_CACHE"); !named.empty()) return named;
  if (const fs::path caches = variable("XDG_CACHE_HOME"); !caches.empty()) return caches / "isobit";
  if (const fs::path home = variable("HOME"); !home.empty()) return home / ".cache" / "isobit";
  return std::nullopt;
}

fs::path Cache::path_of(const Hash& key) const { return folder_.value_or("") / format("{}{}", key.hex(), kExtension); }

std::optional<std::string> Cache::kept(const Hash& key) const {
  if (const auto found = loaded_.find(key); found != loaded_.end()) return found->second;
  return std::nullopt;
}

std::optional<std::string> Cache::cached(const Hash& key) const {
  std::error_code ignored;
  if (!folder_ || !fs::exists(path_of(key), ignored)) return std::nullopt;
  try {
    const MappedFile file(path_of(key));
    const std::string_view sum = file.bytes().substr(0, key.hex().size());
    const std::string_view value = file.bytes().substr(sum.size());
    if (sum != checksum(key, value)) return std::nullopt;
    fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
    return std::string(value);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Cache::cache(const Hash& key, const std::string& value) {
  if (!folder_) return;
  std::error_code ignored;
  fs::create_directories(*folder_, ignored);
  try {
    const std::string sum = checksum(key, value);
    write_atomically(path_of(key), std::array<std::string_view, 2>{sum, value}, Durability::process_crash);
    written_ = true;
  } catch (const Error& error) {
    const std::scoped_lock lock(failure_lock_);
    failure_ = error.what();
  }
}

void Cache::trim() const {
  struct Entry {
    fs::file_time_type used;
    std::uintmax_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_.value_or(""), error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    std::error_code gone;
    const Entry entry{file->last_write_time(gone), file->file_size(gone), file->path()};
    if (!gone && entry.path.extension() == kExtension) entries.push_back(entry);
  }
  std::ranges::sort(entries, std::greater<>(), &Entry::used);
  std::uintmax_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > kMostBytes) fs::remove(entry.path, error);
  }
}

std::map<Hash, std::string> Cache::finish(const Observer& observer) {
  if (written_) trim();
  if (!failure_.empty() && observer.message)
    observer.message(Severity::warning,
                     "The next build will be as slow as this one, because the cache is not writable: " + failure_);
  return std::move(kept_);
}

}  // namespace isobit::engine
