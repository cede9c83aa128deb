#pragma once

#include <memory>
#include <span>

#include "cuda/selection.hpp"

namespace isobit::cuda {

/// The first run launches its kernels one by one, and so does a run inside the caller's own capture. Later ones launch
/// one graph, in which new sizes and buffers are updated. Borrowed memory that a captured run uses lasts as long as
/// that graph.
std::unique_ptr<schedule::Launcher> create_launcher(const Device& device, const schedule::Plan& plan,
                                                    std::span<const CompiledKernel> kernels);

}  // namespace isobit::cuda
