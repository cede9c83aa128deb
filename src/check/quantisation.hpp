// How far quantising a float model may move its results. It follows the rules in docs/quantisation.md, but knows no
// calibration: the steps come from the tensors at hand.
#pragma once

#include "check/spread.hpp"

namespace isobit::check {

/// It broadcasts to the result. `squares` are the sums of the squares of the product's terms.
Array quantised_product_variance(const Computed& product, Accumulation accumulation, const Array& squares);

/// Of a sum, which may read its operands in 8 bits if it is a residual one among convolutions.
std::optional<Array> residual_spread(const Computed& sum, Accumulation accumulation);

}  // namespace isobit::check
