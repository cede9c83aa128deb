// The flags that name parts of the model, and so wait until it is read.
#pragma once

#include "flags.hpp"

namespace isobit::exec {

/// Builds `flags.onnx`. Warnings go to the observer.
Engine build_model(const Flags& flags);

}  // namespace isobit::exec
