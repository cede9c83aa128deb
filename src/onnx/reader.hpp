// Reads an ONNX model into a graph of primitives. docs/operators.md says what it accepts.
#pragma once

#include <string_view>

#include "ir/model.hpp"
#include "onnx/network.hpp"

namespace isobit::onnx {

/// An input that has an initializer is a constant, unless it is overridable. The result does not refer to `bytes`.
/// Throws Error on a model that is damaged or out of scope, whatever its bytes.
ir::Model read(std::string_view bytes, const ir::ReadOptions& options, const PortEdits& edits = {});

}  // namespace isobit::onnx
