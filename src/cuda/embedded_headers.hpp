#pragma once

#include <span>

namespace isobit::cuda {

struct Header {
  const char* name;
  const char* text;
};

/// The files of kernels/cuda and kernels/math. The build generates the definition.
std::span<const Header> embedded_headers();

}  // namespace isobit::cuda
