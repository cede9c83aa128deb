#include "engine/cache_folder.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "base/file.hpp"
#include "base/text.hpp"

namespace isobit::engine {
namespace {

namespace fs = std::filesystem;

fs::path variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets variables
  return value == nullptr ? "" : value;
}

/// It will hold weights, and nobody has said who else may read them.
fs::path made_private(fs::path folder) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  return folder;
}

}  // namespace

std::optional<fs::path> cache_folder(const fs::path& chosen, bool enabled) {
  if (!enabled) return std::nullopt;
  if (!chosen.empty()) return chosen;
  if (fs::path named = variable("ISOBIT_CACHE"); !named.empty()) return named;
  if (const fs::path caches = variable("XDG_CACHE_HOME"); !caches.empty()) return made_private(caches / "isobit");
  if (const fs::path home = variable("HOME"); !home.empty()) return made_private(home / ".cache" / "isobit");
  return std::nullopt;
}

fs::path Shelf::path_of(const Hash& key) const { return folder_ / format("{}{}", key.hex(), extension_); }

bool Shelf::use(const Hash& key) const {
  const fs::path path = path_of(key);
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return fs::exists(path, ignored);
}

void Shelf::write(const Hash& key, std::span<const std::string_view> pieces) const {
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  write_atomically(path_of(key), pieces, Durability::process_crash);
}

void Shelf::trim(std::uint64_t room) const {
  struct Entry {
    fs::file_time_type used;
    std::uintmax_t bytes;
    fs::path path;
  };
  const fs::file_time_type abandoned = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator(); file.increment(error)) {
    const fs::path extension = file->path().extension();
    if (extension != extension_ && extension != kDraftExtension) continue;
    std::error_code gone;
    const Entry entry{file->last_write_time(gone), file->file_size(gone), file->path()};
    if (gone) continue;
    if (extension == extension_) entries.push_back(entry);
    if (extension == kDraftExtension && entry.used < abandoned) fs::remove(entry.path, gone);
  }
  std::ranges::sort(entries, std::greater<>(), &Entry::used);
  std::uintmax_t total = room;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > most_bytes_) fs::remove(entry.path, error);
  }
}

}  // namespace isobit::engine
