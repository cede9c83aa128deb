// The way from a model of any front end to an engine.
#pragma once

#include "engine/front_ends.hpp"
#include "isobit/isobit.hpp"

namespace isobit::engine {

/// As the public functions of the same names. `read` is called once, on this thread.
Engine build(const Reader& read, const BuildOptions& options);
Engine refit(const Engine& engine, const Reader& read, const RefitOptions& options);

}  // namespace isobit::engine
