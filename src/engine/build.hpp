// The way from a model of any front end to an engine.
#pragma once

#include "base/thread_pool.hpp"
#include "engine/front_ends.hpp"
#include "isobit/isobit.hpp"

namespace isobit::engine {

struct Source {
  Reader read;
  /// The content_hash of the model's bytes, if it has any. With it, the cache need not read a self-contained model.
  std::function<Hash(ThreadPool&)> hash{};
  /// Compiled code and tuning results to start from.
  std::map<Hash, std::string> artifacts{};
};
Engine build(const Source& source, const BuildOptions& options);

/// As the public functions of the same names. `read` is called at most once, on this thread.
Engine build(const Reader& read, const BuildOptions& options);
Engine refit(const Engine& engine, const Reader& read, const RefitOptions& options);

}  // namespace isobit::engine
