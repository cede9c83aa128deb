#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// Exporters spell `data[:, 1:, :8] = updates` as a scatter whose indices count through a box. Given the operands of
/// an overwriting scatter, this gives the same result as a choice between two tensors, which fuses; or nothing if
/// the indices are not of that form.
OptionalValue as_slice_assignment(Value data, const Values& indices, Value updates);

}  // namespace isobit::ops
