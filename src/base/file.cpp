#include "base/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <optional>
#include <random>
#include <system_error>

#include "base/text.hpp"

namespace isobit {
namespace {

struct Descriptor {
  explicit Descriptor(int descriptor) : number(descriptor) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  int number;
};

std::string last_error() { return std::generic_category().message(errno); }

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

struct Content {
  std::span<const std::string_view> pieces;
  Durability durability;
  /// Of the file that it replaces.
  std::optional<mode_t> permissions;
};

bool write_content(int descriptor, const Content& content) {
  // Not every file system has permissions. The draft was opened with no more than these.
  if (content.permissions) fchmod(descriptor, *content.permissions);
  return std::ranges::all_of(content.pieces, [&](std::string_view piece) { return write_all(descriptor, piece); }) &&
         (content.durability == Durability::process_crash || fsync(descriptor) == 0);
}

/// The file has no name until it is whole, where the system allows that, so that a killed writer leaves nothing behind.
bool write_draft(const std::filesystem::path& draft, const Content& content) {
  const mode_t mode = content.permissions.value_or(0666);
  if (const Descriptor file(open(draft.parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode));
      file.number >= 0) {
    if (!write_content(file.number, content)) return false;
    const std::string handle = format("/proc/self/fd/{}", file.number);
    if (linkat(AT_FDCWD, handle.c_str(), AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) == 0) return true;
  }
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  return file.number >= 0 && write_content(file.number, content);
}

}  // namespace

void copy_out(void* to, std::string_view from, const CopiedBytes& copied) {
  constexpr std::size_t kPiece = 4 << 20;
  for (std::size_t done = 0; done < from.size(); done += kPiece) {
    const std::string_view piece = from.substr(done, kPiece);
    std::memcpy(static_cast<char*>(to) + done, piece.data(), piece.size());
    if (copied) copied(piece);
  }
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0) {
    fail("cannot read '{}': {}. Check the path and its permissions.", path.string(), last_error());
  }
  if (!S_ISREG(status.st_mode)) fail("'{}' is not a file. Give the path of a file.", path.string());
  size_ = static_cast<std::size_t>(status.st_size);
  if (size_ == 0) return;
  data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (data_ == MAP_FAILED) fail("cannot map '{}': {}. Copy it to a local disk.", path.string(), last_error());
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

CopiedBytes MappedFile::forgetter() const {
  return [start = static_cast<char*>(data_), size = size_](std::string_view part) {
    // A read maps the pages around it too. This is a multiple of every page size.
    constexpr std::size_t kAround = 64 << 10;
    const auto offset = reinterpret_cast<std::uintptr_t>(part.data()) - reinterpret_cast<std::uintptr_t>(start);
    if (part.size() < kAround || offset > size || part.size() > size - offset) return;
    const std::size_t first = offset / kAround * kAround;
    madvise(start + first, offset + part.size() - first, MADV_DONTNEED);
  };
}

void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                      Durability durability) {
  Content content{pieces, durability, std::nullopt};
  if (struct stat status{}; stat(path.c_str(), &status) == 0) {
    // Renaming would replace the device or the pipe itself, and root may do that even to /dev/null.
    if (!S_ISREG(status.st_mode))
      fail("cannot write '{}': it exists and is not a file. Give the path of a file.", path.string());
    content.permissions = status.st_mode & 0777U;
  }
  std::random_device random;
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::filesystem::path draft = folder / format(".isobit-{:08x}{:08x}{}", random(), random(), kDraftExtension);
  if (write_draft(draft, content) && rename(draft.c_str(), path.c_str()) == 0) {
    // The new name survives a loss of power only once its folder is on the disk. Not every file system offers that.
    if (durability == Durability::power_loss) fsync(Descriptor(open(folder.c_str(), O_RDONLY | O_CLOEXEC)).number);
    return;
  }
  const std::string reason = last_error();
  unlink(draft.c_str());
  fail("cannot write '{}': {}. Choose a writable folder with free space; an earlier file there is unchanged.",
       path.string(), reason);
}

}  // namespace isobit
