// Operators whose axes are an input.
#pragma once

#include <functional>

#include "onnx/call.hpp"

namespace isobit::onnx {

/// `formula` of input 0 and of the set of axes, among `rank`, that input `position` names.
///
/// Axes that follow from sizes make variants. If they depend on data, each possible set gets a branch.
Value along_given_axes(const Call& c, std::size_t position, int rank,
                       const std::function<Value(Value, const Ints&)>& formula);

}  // namespace isobit::onnx
