// How far a primitive's result may stray before it is stored: by the order of a sum, or by a library's approximation.
#pragma once

#include <optional>

#include "check/numerics.hpp"
#include "reference/interpreter.hpp"

namespace isobit::check {

using reference::Array;
using reference::Arrays;

/// A node with its operands and its unrounded result, which is dense.
struct Computed {
  reference::Interpreter& interpreter;
  ir::Id id;
  const Arrays& operands;
  const Array& result;
};

/// The standard deviation of each element, or nothing for an operation that IEEE 754 defines. That of a product
/// includes the rounding of its operands if `with_operands`.
std::optional<Array> spread_of(const Computed& node, const Storage& storage, bool with_operands = false);

/// The largest share by which truncation inside tensor cores may shrink all the results of a product.
double shrinkage_of(const ir::Graph& graph, ir::Id product, std::int64_t terms, const Storage& storage);

/// The length of a product's sums.
std::int64_t terms_of(const reference::Interpreter& interpreter, ir::Id product);

}  // namespace isobit::check
