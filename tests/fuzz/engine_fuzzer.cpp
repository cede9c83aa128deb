// An input is an engine file. Its checksum is made right first, or nearly no input would get past it.
#include <cstring>

#include "engine/engine_file.hpp"
#include "exercise.hpp"
#include "mutation.hpp"

namespace {

// The header of docs/engine-file.md.
constexpr std::size_t kLengthOffset = 16;
constexpr std::size_t kHashOffset = 24;
constexpr std::size_t kHeaderBytes = 40;
constexpr std::int64_t kAlignment = 64;

std::string_view message_of(std::string_view file) {
  std::uint64_t length = 0;
  std::memcpy(&length, &file[kLengthOffset], sizeof length);
  return file.substr(kHeaderBytes, length);
}

std::string with_message(std::string_view file, std::string_view message) {
  const auto aligned = [](std::size_t size) -> std::size_t { return isobit::round_up(size, kAlignment); };
  std::string result = std::string(file.substr(0, kHeaderBytes)).append(message);
  const std::uint64_t length = message.size();
  std::memcpy(&result[kLengthOffset], &length, sizeof length);
  if (const std::size_t weights = aligned(kHeaderBytes + message_of(file).size()); weights < file.size()) {
    result.resize(aligned(result.size()));
    result.append(file.substr(weights));
  }
  return result;
}

void seal(std::string& file) {
  if (file.size() < kHeaderBytes) return;
  const isobit::Hash hash = isobit::hash_text(message_of(file));
  std::memcpy(&file[kHashOffset], &hash, sizeof hash);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t room, unsigned seed) {
  using namespace isobit::fuzz;
  const std::string_view file(data, size);
  return replace_input(data, size, room, seed,
                       size < kHeaderBytes ? "" : with_message(file, mutate_message(message_of(file), seed)));
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace isobit;
  std::string file(data, size);
  seal(file);
  try {
    if (fuzz::is_small(engine::decode(file, "the engine").graph))
      fuzz::run_once(load(std::as_bytes(std::span(file)), {.target = "cpu", .use_cache = false, .threads = 1}));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
