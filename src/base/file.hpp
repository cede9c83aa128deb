#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace isobit {

/// A whole file, mapped read-only for as long as the object lives.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

enum class Durability : bool { process_crash, power_loss };

/// Writes the pieces, in order, so that readers see the old file or the whole new one, whatever happens meanwhile.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                      Durability durability);

}  // namespace isobit
