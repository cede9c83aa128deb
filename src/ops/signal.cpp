#include "ops/signal.hpp"

#include <numbers>

#include "base/errors.hpp"
#include "ops/layout.hpp"

namespace isobit::ops {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

Value reals_below(Builder& builder, const Expr& count, int trailing_axes = 0) {
  return cast(iota(builder, count, trailing_axes), DType::f64);
}

}  // namespace

Value dft(Value x, std::int64_t axis, const Expr& length, bool inverse, bool one_sided) {
  Builder& builder = x.builder();
  const int along = x.axis(axis);
  if (along == x.rank() - 1) reject("the last axis holds the real and imaginary parts, and cannot be transformed");
  in_range(x.fixed_size(-1), 1, 2, "the size of a signal's last axis");
  const bool real_result = inverse && one_sided;
  const Expr half = floordiv(length, 2) + 1;
  const Expr terms = min(x.size(along), real_result ? half : length);
  const Value term = iota(builder, terms);
  Value signal = cast(move_axis(narrow(x, along, 0, terms), along, -1), DType::f64);
  // Each frequency but the first and the middle one also stands for its mirror image.
  if (real_result) signal = select(equal(term, 0) | equal(term * 2, length), signal, signal * 2);

  Value result = x.sibling(builder.fft(pad_axis(signal, -1, 0, length - terms, 0).id(), inverse));
  if (one_sided) result = inverse ? narrow(result, -2, 0, 1) : narrow(result, -1, 0, min(half, length));
  return move_axis(cast(inverse ? result / length : result, x.dtype()), -1, along);
}

Value stft(Value x, std::int64_t step, const Expr& length, const OptionalValue& window, bool one_sided) {
  if (x.rank() == 2) x = unsqueeze(x, {2});  // as PyTorch exports a real signal
  x.expect_rank(3, 3);
  const Expr count = floordiv(x.size(1) - length, positive(step, "the step between frames")) + 1;
  Value frames = cast(x.sibling(x.builder().window(x.id(), 1, count, length, step, 1)), DType::f64);
  if (window) frames = frames * reshape(cast(*window, DType::f64), {length, 1});
  return cast(dft(frames, 2, length, false, one_sided), x.dtype());
}

Value cosine_window(Builder& builder, const Expr& size, const std::vector<double>& coefficients, bool periodic,
                    DType dtype) {
  const Value angles = reals_below(builder, size) * kTurn / (periodic ? size : size - 1);
  Value window = full(builder, DType::f64, {size}, coefficients.at(0));
  for (std::int64_t k = 1; k < std::ssize(coefficients); ++k)
    window = window + map(Fn::cos, {angles * k}) * coefficients[k];
  return cast(window, dtype);
}

Value mel_weights(const MelScale& scale, DType dtype) {
  constexpr double kBreakHertz = 700;
  Builder& builder = scale.sample_rate.builder();
  const auto real = [](Value scalar) { return cast(reshape(scalar, {}), DType::f64); };
  const Value lowest = map(Fn::log1p, {real(scale.lowest_hertz) / kBreakHertz});
  const Value step = (map(Fn::log1p, {real(scale.highest_hertz) / kBreakHertz}) - lowest) / (scale.bins + 2);
  const Value hertz = map(Fn::expm1, {reals_below(builder, scale.bins + 2) * step + lowest}) * kBreakHertz;
  const Value corners = floor(hertz * (scale.dft_length + 1) / real(scale.sample_rate));
  const Value left = narrow(corners, 0, 0, scale.bins);
  const Value peak = narrow(corners, 0, 1, scale.bins);
  const Value right = narrow(corners, 0, 2, scale.bins);
  const Value frequency = reals_below(builder, floordiv(scale.dft_length, 2) + 1, 1);
  const Value slope =
      select(less(frequency, peak), (frequency - left) / (peak - left), (right - frequency) / (right - peak));
  return cast(select(equal(frequency, peak), 1, maximum(slope, 0)), dtype);
}

}  // namespace isobit::ops
