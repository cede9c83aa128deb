// The steps of attention's running softmax that are not sums of products. The GPU and its emulation share them.
#pragma once

#include "math/ops.hpp"

namespace isobit::math {

ISOBIT_FN float minus_infinity() { return float_from_bits(0xff800000); }

// What is subtracted from a row's scores, given the largest so far. A row that is all masked so far has weights of 0.
ISOBIT_FN float softmax_origin(float largest) { return largest == minus_infinity() ? 0.0f : largest; }

ISOBIT_FN float softmax_weight(float score, float origin) { return coarse::exp_nonpositive(score - origin); }

// `total` is the sum of the row's weights, and `inverse` is 1 / total.
ISOBIT_FN float normalised(float sum, float total, float inverse, bool nan_guard) {
  return nan_guard && !(total > 0) ? 0.0f : fma(sum, inverse, 0.0f);
}

}  // namespace isobit::math
