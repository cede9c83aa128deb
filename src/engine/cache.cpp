#include "engine/cache.hpp"

#include <algorithm>
#include <array>

#include "base/file.hpp"
#include "engine/assemble.hpp"

namespace isobit::engine {
namespace {

constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 30;

/// It covers the key, so that an entry under the wrong name is damaged too.
std::string checksum(const Hash& key, std::string_view value) {
  return hash_text(key.hex() + hash_text(value).hex()).hex();
}

}  // namespace

Cache::Cache(const std::optional<std::filesystem::path>& folder, std::map<Hash, std::string> loaded)
    : loaded_(std::move(loaded)) {
  if (folder) shelf_.emplace(*folder, ".isobit-cache", kMostBytes);
}

std::optional<std::string> Cache::kept(const Hash& key) const {
  for (const auto* entries : {&kept_, &loaded_}) {
    if (const auto found = entries->find(key); found != entries->end()) return found->second;
  }
  return std::nullopt;
}

bool Cache::mentions(const std::string& value) const {
  return std::ranges::any_of(loaded_, [&](const auto& entry) { return entry.second == value; });
}

std::optional<std::string> Cache::cached(const Hash& key) const {
  if (!shelf_ || !shelf_->use(key)) return std::nullopt;
  try {
    const MappedFile file(shelf_->path_of(key));
    const std::string_view sum = file.bytes().substr(0, key.hex().size());
    const std::string_view value = file.bytes().substr(sum.size());
    if (sum != checksum(key, value)) return std::nullopt;
    return std::string(value);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Cache::cache(const Hash& key, const std::string& value) {
  if (!shelf_) return;
  try {
    const std::string sum = checksum(key, value);
    shelf_->write(key, std::array<std::string_view, 2>{sum, value});
    written_ = true;
  } catch (const Error& error) {
    const std::scoped_lock lock(failure_lock_);
    failure_ = error.what();
  }
}

std::map<Hash, std::string> Cache::finish(const Observer& observer) {
  if (shelf_ && written_) shelf_->trim();
  if (!failure_.empty()) warn_of_unwritable_cache(observer, failure_);
  return std::move(kept_);
}

}  // namespace isobit::engine
