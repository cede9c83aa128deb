// The part of the cache that holds canonical graphs with their weights. With the kernels and the tuning results of
// engine/cache.hpp, which have keys of their own, that is a whole engine.
#pragma once

#include "engine/cache_folder.hpp"
#include "engine/processor.hpp"
#include "ir/model.hpp"

namespace isobit::engine {

class GraphCache {
 public:
  /// Both must outlive it.
  GraphCache(const BuildOptions& options, const Host& host);

  [[nodiscard]] bool is_enabled() const { return shelf_.has_value(); }

  /// The key of a self-contained model whose bytes have this hash, and that of any model as it was read.
  [[nodiscard]] Hash key_of(const Hash& bytes) const;
  [[nodiscard]] Hash key_of(const ir::Model& model) const;

  /// Nothing if the entry is missing or damaged.
  [[nodiscard]] std::optional<ir::Model> find(const Hash& key) const;
  /// A failure is only a warning.
  void store(const Hash& key, const ir::Model& canonical) const;

 private:
  const BuildOptions& options_;
  const Host& host_;
  std::optional<Shelf> shelf_;
  /// Of all that decides a canonical graph, but for the model.
  Hash settings_;
};

/// For a front end that can recognise a model without reading it: the file that it may keep among the graphs, under
/// their limit, once `room` bytes are free for it. Nothing if the cache is off or too small.
std::optional<std::filesystem::path> cache_entry(const BuildOptions& options, std::string_view key, std::uint64_t room);

/// A hash that several threads compute. `hashed` is told of the parts that they are done with.
Hash content_hash(std::string_view bytes, ThreadPool& pool, const CopiedBytes& hashed = {});

}  // namespace isobit::engine
