#pragma once

#include "engine/processor.hpp"

namespace isobit::engine {

/// canonical::canonicalise with `options.calibrate`. It also reports the nodes that the samples keep in float32.
ir::Graph canonicalise_with_samples(ir::Graph graph, const canonical::Types& types, const Host& host,
                                    const BuildOptions& options);

}  // namespace isobit::engine
