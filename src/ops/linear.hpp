// Products of matrices and tensors, of any numeric type.
#pragma once

#include <string_view>

#include "ops/value.hpp"

namespace isobit::ops {

/// NumPy's matmul: a vector counts as a row or a column, and batch axes broadcast.
Value matmul(Value a, Value b);
/// alpha * a b + beta * c. A beta of 0 leaves c unread.
Value gemm(Value a, Value b, const OptionalValue& c, double alpha = 1, double beta = 1);
/// result[m, s] = x[m] weights[groups[m, s]] + bias[groups[m, s]], for x[m, k] and weights[g, k, n].
Value grouped_matmul(Value x, Value weights, Value groups, const OptionalValue& bias);
/// NumPy's einsum. Operands are contracted from left to right. `is_weight` marks those that the model stores as they
/// are. A part of a table is none, even if it is known to be the whole.
Value einsum(std::string_view equation, const Values& operands, const std::vector<bool>& is_weight);
/// Of the matrices in the last two axes, by elimination with partial pivoting.
Value determinant(Value x);

}  // namespace isobit::ops
