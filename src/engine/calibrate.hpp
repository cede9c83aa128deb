#pragma once

#include "engine/processor.hpp"

namespace isobit::engine {

/// Canonicalises a graph, and keeps in float32 what BuildOptions::calibrate shows to be too large. `note` lists that.
ir::Graph canonicalise_with_samples(ir::Graph graph, const Host& host, const BuildOptions& options, std::string& note);

}  // namespace isobit::engine
