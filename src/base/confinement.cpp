#include "base/confinement.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace isobit {
namespace {

namespace fs = std::filesystem;

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

/// A Hugging Face cache links models--NAME/snapshots/REVISION/FILE to a blob of that model, or of the whole cache.
bool is_cached_blob(const fs::path& path, fs::path folder) {
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    const fs::path model = folder.parent_path();
    if (folder.filename() == "snapshots" && model.filename().string().starts_with("models--")) {
      return lies_in(path, model / "blobs") || lies_in(path, model.parent_path() / "blobs");
    }
  }
  return false;
}

}  // namespace

fs::path locate_beside_model(const fs::path& folder, std::string_view location, std::string_view what) {
  const fs::path relative(location);
  const auto refuse = [&] {
    fail("{} '{}' lies outside the model's folder. Copy it beside the model.", what, location);
  };
  if (relative.is_absolute() || std::find(relative.begin(), relative.end(), "..") != relative.end()) refuse();
  std::error_code error;
  const fs::path root = fs::canonical(folder, error);
  fs::path path = error ? root : fs::canonical(root / relative, error);
  if (error)
    fail("cannot find {} '{}': {}. Copy it beside the model.", what, (folder / relative).string(), error.message());
  if (!lies_in(path, root) && !is_cached_blob(path, root)) refuse();
  return path;
}

}  // namespace isobit
