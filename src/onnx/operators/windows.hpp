#pragma once

#include "onnx/call.hpp"
#include "ops/window.hpp"

namespace isobit::onnx {

/// The attributes that convolutions and pooling share.
ops::Window window_of(const Call& c);

}  // namespace isobit::onnx
