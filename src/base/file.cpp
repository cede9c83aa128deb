#include "base/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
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

}  // namespace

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

void write_atomically(const std::filesystem::path& path, std::span<const std::string_view> pieces,
                      Durability durability) {
  // Renaming would replace the device or the pipe itself, and root may do that even to /dev/null.
  if (struct stat status{}; stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode))
    fail("cannot write '{}': it exists and is not a file. Give the path of a file.", path.string());
  std::random_device random;
  const std::filesystem::path draft = path.parent_path() / format(".isobit-{:08x}{:08x}.part", random(), random());
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  bool good = file.number >= 0;
  for (const std::string_view piece : pieces) good = good && write_all(file.number, piece);
  good = good && (durability == Durability::process_crash || fsync(file.number) == 0);
  if (good && rename(draft.c_str(), path.c_str()) == 0) return;
  const std::string reason = last_error();
  if (file.number >= 0) unlink(draft.c_str());
  fail("cannot write '{}': {}. Choose a writable folder with free space; an earlier file there is unchanged.",
       path.string(), reason);
}

}  // namespace isobit
