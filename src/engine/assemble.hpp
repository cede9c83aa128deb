// From a canonical graph to an engine: scheduling and compiling, which change no bit.
#pragma once

#include "engine/engine_file.hpp"
#include "engine/processor.hpp"

namespace isobit::engine {

/// Of `options`, the target, the arithmetic and the threads are already in the other arguments.
Engine assemble(Module module, const Processor& processor, const Host& host, const LoadOptions& options, Tune tune);

/// Whether the arithmetic changes a bit of any variant.
bool uses_tensor_cores(const Module& module);
bool has_float8_products(const Module& module);

/// An engine for a canonical graph on the CPU, with no cache. The arithmetic is kIeee, or is modelled.
Engine assemble_on_cpu(ir::Graph graph, std::string_view arithmetic, const Host& host, const Plugins& plugins = {});

inline void tell(const Observer& observer, Severity severity, std::string_view text) {
  if (observer.message) observer.message(severity, text);
}

inline void warn_of_unwritable_cache(const Observer& observer, const std::string& failure) {
  tell(observer, Severity::warning,
       "The next build will be as slow as this one, because the cache is not writable: " + failure);
}

}  // namespace isobit::engine
