#include "engine/graph_cache.hpp"

#include <link.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "base/text.hpp"
#include "engine/assemble.hpp"
#include "engine/graph_format.hpp"
#include "ir/variants.hpp"

namespace isobit::engine {
namespace {

std::uint64_t default_size() {
  constexpr std::uint64_t kDefault = std::uint64_t{5} << 30;
  const char* value = std::getenv("ISOBIT_ENGINE_CACHE_SIZE");  // NOLINT(concurrency-mt-unsafe): nothing sets variables
  if (value == nullptr || *value == '\0') return kDefault;
  const char* end = value + std::strlen(value);
  std::uint64_t bytes = 0;
  if (const auto parsed = std::from_chars(value, end, bytes); parsed.ec != std::errc() || parsed.ptr != end)
    fail("ISOBIT_ENGINE_CACHE_SIZE is '{}'. Set it to a number of bytes, or unset it.", value);
  return bytes;
}

/// The notes of the binary that holds this code. The linker's build id is among them, so two builds of one version of
/// isobit share no entry.
std::string binary_notes() {
  std::string notes;
  dl_iterate_phdr(
      [](dl_phdr_info* binary, std::size_t /*size*/, void* found) {
        const std::span segments(binary->dlpi_phdr, binary->dlpi_phnum);
        const std::uintptr_t own = reinterpret_cast<std::uintptr_t>(&binary_notes) - binary->dlpi_addr;
        const auto holds_own = [&](const auto& segment) {
          return segment.p_type == PT_LOAD && own - segment.p_vaddr < segment.p_memsz;
        };
        if (std::ranges::none_of(segments, holds_own)) return 0;
        for (const auto& segment : segments) {
          // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers
          const auto* start = reinterpret_cast<const char*>(binary->dlpi_addr + segment.p_vaddr);
          if (segment.p_type == PT_NOTE) static_cast<std::string*>(found)->append(start, segment.p_memsz);
        }
        return 1;
      },
      &notes);
  return notes;
}

/// Each with its length, so that no two lists give the same text.
std::string listed(const std::vector<std::string>& texts) {
  std::string list;
  for (const std::string& text : texts) list += format("{}:{}", text.size(), text);
  return list;
}

std::vector<std::string> unlisted(std::string_view list) {
  std::vector<std::string> texts;
  while (!list.empty()) {
    std::size_t size = 0;
    const std::size_t start = std::from_chars(list.begin(), list.end(), size).ptr + 1 - list.begin();
    if (start > list.size() || size > list.size() - start) fail("its notes are malformed");
    texts.emplace_back(list.substr(start, size));
    list.remove_prefix(start + size);
  }
  return texts;
}

std::string describe_sample(const Sample& sample) {
  std::vector<std::string> parts;
  for (const auto& [name, tensor] : sample) {
    // The build refuses a sample that is not on the host.
    const bool readable = tensor.memory == Memory::host && tensor.data != nullptr;
    parts.insert(parts.end(), {name, std::string(name_of(tensor.dtype)), to_string(tensor.shape),
                               readable ? hash_bytes(tensor.data, tensor.bytes()).hex() : ""});
  }
  return listed(parts);
}

Hash hash_settings(const BuildOptions& options) {
  static const std::string kRelease = listed({std::string(version()), binary_notes()});
  std::vector<std::string> parts{kRelease, encode_settings(settings_of(options)), format("{}", options.all_outputs),
                                 listed(options.outputs)};
  for (const Sample& sample : options.calibrate) parts.push_back(describe_sample(sample));
  return hash_text(listed(parts));
}

std::optional<Shelf> shelf_of(const BuildOptions& options) {
  const std::optional<std::filesystem::path> folder = cache_folder(options.cache, options.use_cache);
  if (!folder) return std::nullopt;
  const std::uint64_t size = options.engine_cache_size ? *options.engine_cache_size : default_size();
  return size == 0 ? std::nullopt : std::optional(Shelf(*folder, ".isobit-graph", size));
}

}  // namespace

GraphCache::GraphCache(const BuildOptions& options, const Host& host) : options_(options), host_(host) {
  // A dump shows every pass.
  if (!host.dump().is_enabled()) shelf_ = shelf_of(options);
  if (shelf_) settings_ = hash_settings(options);
}

Hash GraphCache::key_of(const Hash& bytes) const { return hash_text(listed({"bytes", bytes.hex(), settings_.hex()})); }

Hash GraphCache::key_of(const ir::Model& model) const {
  WeightWriter weights;  // The message holds their hashes.
  std::vector<std::string> graphs;
  for (const ir::Graph* graph : ir::graphs_of(model)) graphs.push_back(encode_graph(*graph, weights));
  return hash_text(
      listed({"graph", listed(graphs), std::to_string(model.own_outputs), listed(model.notes), settings_.hex()}));
}

// An entry is an engine file. Its one artifact has the entry's key, which shows that it has the right name, and holds
// the notes.
std::optional<ir::Model> GraphCache::find(const Hash& key) const {
  if (!shelf_ || !shelf_->use(key)) return std::nullopt;
  try {
    const MappedFile file(shelf_->path_of(key));
    Module module = decode(file.bytes(), "the entry", host_.pool().get(), file.forgetter());
    if (!module.artifacts.contains(key)) fail("it has another's name");
    return ir::Model{std::move(module.graph), module.own_outputs, unlisted(module.artifacts[key]), false,
                     std::move(module.variants)};
  } catch (const Error&) {
    tell(options_.observer, Severity::note,
         format("The cache entry '{}' cannot be read, and is built again.", shelf_->path_of(key).string()));
    return std::nullopt;
  }
}

void GraphCache::store(const Hash& key, const ir::Model& canonical) const {
  if (!shelf_) return;
  std::vector<ir::Graph> graphs;
  for (const ir::Graph* graph : ir::graphs_of(canonical)) graphs.push_back(*graph);
  const Encoded file({.own_outputs = canonical.own_outputs, .artifacts = {{key, listed(canonical.notes)}}}, graphs);
  if (file.size() > shelf_->most_bytes()) {
    return tell(options_.observer, Severity::note,
                format("The engine is not cached, as it takes {} bytes and engine_cache_size is {}.", file.size(),
                       shelf_->most_bytes()));
  }
  try {
    shelf_->trim(file.size());
    shelf_->write(key, file.pieces());
    // Other processes may have written meanwhile.
    shelf_->trim();
  } catch (const Error& error) {
    warn_of_unwritable_cache(options_.observer, error.what());
  }
}

std::optional<std::filesystem::path> cache_entry(const BuildOptions& options, std::string_view key,
                                                 std::uint64_t room) {
  const std::optional<Shelf> shelf = shelf_of(options);
  if (!shelf || room > shelf->most_bytes()) return std::nullopt;
  const Hash hash = hash_text(listed({"entry", std::string(key), hash_settings(options).hex()}));
  if (!shelf->use(hash) && room != 0) {
    std::error_code ignored;
    std::filesystem::create_directories(shelf->path_of(hash).parent_path(), ignored);
    shelf->trim(room);
  }
  return shelf->path_of(hash);
}

Hash content_hash(std::string_view bytes, ThreadPool& pool, const CopiedBytes& hashed) {
  constexpr std::size_t kPiece = 2 << 20;
  std::vector<Hash> hashes(bytes.size() / kPiece + 1);
  pool.run(std::ssize(hashes), [&](std::int64_t index, int /*worker*/) {
    const std::string_view piece = bytes.substr(index * kPiece, kPiece);
    hashes[index] = hash_text(piece);
    if (hashed) hashed(piece);
  });
  return hash_bytes(hashes.data(), hashes.size() * sizeof(Hash));
}

}  // namespace isobit::engine
