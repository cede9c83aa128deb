#include "base/dump.hpp"

#include <array>
#include <cstdlib>

#include "base/file.hpp"
#include "base/text.hpp"

namespace isobit {
namespace {

/// Making a folder is atomic, so builds in several processes can share `root`.
std::filesystem::path new_folder_in(const std::filesystem::path& root) {
  std::error_code error;
  std::filesystem::create_directories(root, error);
  for (int number = 0; !error; ++number) {
    std::filesystem::path folder = root / std::to_string(number);
    if (std::filesystem::create_directory(folder, error)) return folder;
  }
  fail("ISOBIT_DUMP is '{}', where no folder can be made: {}. Name another folder, or unset it.", root.string(),
       error.message());
}

}  // namespace

Dump Dump::from_environment() {
  Dump dump;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing here sets variables
  if (const char* root = std::getenv("ISOBIT_DUMP")) dump.root_ = root;
  return dump;
}

void Dump::write(std::string_view name, std::string_view text) const {
  if (folder_.empty()) folder_ = new_folder_in(root_);
  write_atomically(folder_ / format("{:03}-{}", files_++, name), std::array{text}, Durability::process_crash);
}

}  // namespace isobit
