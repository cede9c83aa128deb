// Products of 8-bit integers with zero points, from products without any.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// Quantised integers less their zero point, which is a whole float32. It broadcasts to them, and has a size of 1
/// along the axes that a product sums. That of a convolution's input is one number.
struct Codes {
  Value codes;
  OptionalValue zero{};
};

/// The product is `sums` less each of `excess`, which broadcast to it.
struct IntegerProduct {
  Value sums;
  Values excess;
};

/// `product` is a matmul or a convolution whose inputs are replaced. `dtype` is int32 or float32.
IntegerProduct integer_product(ir::Node product, Codes a, Codes b, DType dtype);

/// A parameter of each of a product's weights, which varies only with the column, as one of its results.
Value by_column(const ir::Node& product, Value parameter);

/// The number that all elements of a constant have, seen through views and widening casts.
std::optional<double> uniform_number(Value x);

}  // namespace isobit::ops
