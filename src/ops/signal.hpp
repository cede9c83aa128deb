// Fourier transforms and their windows. The last axis of a signal has one element if it is real, and two if complex.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// Pads or crops `axis` to `length` and transforms it, in float64. With `one_sided`, a transform gives
/// only the first length / 2 + 1 frequencies, and an inverse takes only those and gives a real signal.
Value dft(Value x, std::int64_t axis, const Expr& length, bool inverse, bool one_sided);
/// The transforms [batch, frames, frequencies, 2] of the frames of x[batch, samples, 1 or 2].
Value stft(Value x, std::int64_t step, const Expr& length, const OptionalValue& window, bool one_sided);

/// The sum of coefficients[k] * cos(2πk i / n), where n is `size` if periodic, and otherwise one less.
Value cosine_window(Builder& builder, const Expr& size, const std::vector<double>& coefficients, bool periodic,
                    DType dtype);

struct MelScale {
  Expr bins, dft_length;
  Value sample_rate, lowest_hertz, highest_hertz;  // scalars
};
/// The triangular filters [dft_length / 2 + 1, bins], with their corners at whole frequencies as ONNX has them.
Value mel_weights(const MelScale& scale, DType dtype);

}  // namespace isobit::ops
