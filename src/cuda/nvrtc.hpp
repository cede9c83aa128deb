#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "base/hash.hpp"
#include "cuda/target.hpp"

namespace isobit::cuda {

/// Major versions of CUDA. A driver runs the code that an NVRTC of its own or of an older one compiles.
constexpr int kOldestCuda = 12;
constexpr int kNewestCuda = 13;

/// Identifies the code that `source` compiles to, whichever NVRTC does it.
Hash code_key(const std::string& source, const Target& target);
/// Identifies that code as compiled for one major version of CUDA.
Hash cubin_key(const Hash& code, int cuda);

/// NVRTC's options, for people.
std::string options_text(const Target& target);

/// A loaded NVRTC, which lives as long as the process.
struct Nvrtc;

/// The first of `libraries`, and then of the system's, that is no newer than `newest_cuda`. Throws if there is none.
/// Once one is found, `libraries` no longer matter. Like the functions below, it may be called from several threads.
const Nvrtc& find_nvrtc(std::span<const std::filesystem::path> libraries, int newest_cuda);
int cuda_of(const Nvrtc& nvrtc);
/// Compiles to a cubin.
std::string compile(const Nvrtc& nvrtc, const std::string& source, const Target& target);

}  // namespace isobit::cuda
