// Which values an honest implementation may turn into infinities.
#pragma once

#include "check/numerics.hpp"
#include "reference/array.hpp"

namespace isobit::check {

/// Calls `visit` for the finite elements of a node's dense value that do not fit its format, or that errors before
/// them may carry over its edge. A tensor that is not computed has no `operands`.
void for_each_overflow(const ir::Node& node, const Format& format, const reference::Array& value,
                       const reference::Arrays& operands, const std::function<void(reference::Cell&)>& visit);

/// The largest magnitude among those elements, or 0.
double overflow_peak(const ir::Node& node, const Format& format, const reference::Array& value,
                     const reference::Arrays& operands);

}  // namespace isobit::check
