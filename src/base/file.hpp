#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string_view>

namespace isobit {

using CopiedBytes = std::function<void(std::string_view part)>;

/// Copies in pieces, and tells `copied` of each unless that is empty.
void copy_out(void* to, std::string_view from, const CopiedBytes& copied);

/// A whole file, mapped read-only for as long as the object lives.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }
  /// Takes parts of bytes() out of the process's memory until they are read again. It must not outlive the file.
  [[nodiscard]] CopiedBytes forgetter() const;

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

enum class Durability : bool { process_crash, power_loss };

/// Of a file that is being written, or whose writer was killed.
constexpr std::string_view kDraftExtension = ".isobit-part";

/// Writes the pieces, in order, so that readers see the old file or the whole new one, whatever happens meanwhile.
/// The new file has the old one's permissions. A symbolic link is replaced, not followed.
void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                      Durability durability);

}  // namespace isobit
