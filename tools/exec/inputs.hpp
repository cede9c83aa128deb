#pragma once

#include "flags.hpp"

namespace isobit::exec {

/// A host tensor for each of the engine's inputs, in order. It has the shape that the flags give it, or else that of
/// the first profile's `opt`; a size that is still open becomes 1, with a warning. Its elements come from the file that
/// the flags name, or are random: integers are 0 or 1, which are valid as masks and as indices.
std::vector<Tensor> make_inputs(const Engine& engine, const Flags& flags);

}  // namespace isobit::exec
