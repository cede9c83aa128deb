// How far quantising a float model may move its results. It follows the rules in docs/quantisation.md, but knows no
// calibration: the steps come from the tensors at hand.
#pragma once

#include "check/spread.hpp"

namespace isobit::check {

/// It broadcasts to the result. `squares` are the sums of the squares of the product's terms.
Array quantised_product_variance(const Computed& product, Accumulation accumulation, const Array& squares);

/// Whether a model itself has quantised both operands of a product to float8.
bool multiplies_float8(const ir::Graph& graph, ir::Id product);
/// Of such a product's sum, of which tensor cores keep 13 bits.
double float8_sum_variance(double total, double squares, double terms);

/// Of a sum, which may read its operands in 8 bits if it is a residual one among convolutions.
std::optional<Array> residual_spread(const Computed& sum, Accumulation accumulation);

}  // namespace isobit::check
