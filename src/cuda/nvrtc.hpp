#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "base/hash.hpp"
#include "cuda/target.hpp"

namespace isobit::cuda {

/// Identifies the code that `source` compiles to, whichever NVRTC does it.
Hash code_key(const std::string& source, const Target& target);

/// Compiles to a cubin. It may be called from several threads. The first call loads NVRTC, trying `libraries` before
/// the system's, and passing over any that is newer than `driver_version` (0 for no driver) can run.
std::string compile(const std::string& source, const Target& target, std::span<const std::filesystem::path> libraries,
                    int driver_version);

}  // namespace isobit::cuda
