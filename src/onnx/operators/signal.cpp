#include "ops/signal.hpp"

#include "onnx/operators.hpp"

namespace isobit::onnx {
namespace {

Value dft(const Call& c) {
  const Value x = c.input();
  const std::int64_t axis = c.has_input(2) ? c.constant_integer(2) : c.integer("axis", c.opset() < 20 ? 1 : -2);
  const bool inverse = c.flag("inverse");
  const bool one_sided = c.flag("onesided");
  const Expr usual = inverse && one_sided ? 2 * (x.size(axis) - 1) : x.size(axis);
  return ops::dft(x, axis, c.has_input(1) ? c.size(1) : usual, inverse, one_sided);
}

Value stft(const Call& c) {
  const Expr length = c.has_input(2) ? c.input(2).size(0) : c.has_input(3) ? c.size(3) : c.input().size(1);
  if (c.has_input(3)) c.builder().require_equal(c.size(3), length, "the window's length is not frame_length");
  return ops::stft(c.input(), c.constant_integer(1), length, c.optional_input(2), c.flag("onesided", true));
}

Value window(const Call& c, const std::vector<double>& coefficients) {
  return ops::cosine_window(c.builder(), c.size(0), coefficients, c.flag("periodic", true),
                            c.dtype("output_datatype", DType::f32));
}

Value hamming_window(const Call& c) {
  return c.opset() < 29 ? window(c, {25.0 / 46, -21.0 / 46})
                        : window(c, {c.real("alpha", 0.54F), -c.real("beta", 0.46F)});
}

Value mel_weight_matrix(const Call& c) {
  return ops::mel_weights({c.size(0), c.size(1), c.input(2), c.input(3), c.input(4)},
                          c.dtype("output_datatype", DType::f32));
}

}  // namespace

void add_signal(OperatorTable& table) {
  table.add("BlackmanWindow", [](const Call& c) { return window(c, {0.42, -0.5, 0.08}); });
  table.add("DFT", dft, "Constant `axis`. An FFT of any length, in float64.");
  table.add("HammingWindow", hamming_window);
  table.add("HannWindow", [](const Call& c) { return window(c, {0.5, -0.5}); });
  table.add("MelWeightMatrix", mel_weight_matrix);
  table.add("STFT", stft, "Constant `frame_step`. Each frame is a DFT.");
}

}  // namespace isobit::onnx
