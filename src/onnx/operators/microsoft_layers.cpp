// The fused operators that ONNX Runtime's optimiser leaves in convolutional and diffusion models.
#include "base/errors.hpp"
#include "onnx/operators.hpp"
#include "onnx/operators/windows.hpp"
#include "ops/convolution.hpp"
#include "ops/elementwise.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/normalisation.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

/// The operator that `activation` names, with the parameters that were its attributes, in ONNX's order.
Value activated(const Call& c, Value x, const std::function<double(int position, double otherwise)>& parameter) {
  const std::string_view name = c.text("activation", "");
  if (name.empty()) return x;
  if (name == "Relu") return relu(x);
  if (name == "Tanh") return ops::map(Fn::tanh, {x});
  if (name == "Sigmoid") return ops::map(Fn::sigmoid, {x});
  if (name == "Softplus") return softplus(x);
  if (name == "Softsign") return softsign(x);
  if (name == "HardSwish") return hard_swish(x);
  if (name == "LeakyRelu") return leaky_relu(x, parameter(0, 0.01F));
  if (name == "ThresholdedRelu") return thresholded_relu(x, parameter(0, 1));
  if (name == "Elu") return elu(x, parameter(0, 1));
  if (name == "Selu") return elu(x, parameter(0, 1.67326319F), parameter(2, 1.05070102F));
  if (name == "HardSigmoid") return hard_sigmoid(x, parameter(0, 0.2F), parameter(1, 0.5));
  if (name == "Clip") return clamp(x, parameter(0, -ops::kInfinity), parameter(1, ops::kInfinity));
  fail("the activation '{}' is not supported. Use the model as it was before ONNX Runtime optimised it.", name);
}

Value fused_conv(const Call& c) {
  const Value y = conv(c.input(0), c.input(1), c.optional_input(2), window_of(c), c.integer("group", 1));
  const std::vector<double> parameters = c.reals("activation_params");
  return activated(c, c.has_input(3) ? y + c.input(3) : y, [&](int position, double otherwise) {
    return position < std::ssize(parameters) ? parameters[position] : otherwise;
  });
}

Value fused_gemm(const Call& c) {
  const Value y = as_tensor(operators().find("", "Gemm")->translate(c)[0]);
  return activated(c, y, [&](int position, double otherwise) {
    return c.real(position == 0   ? "activation_alpha"
                  : position == 1 ? "activation_beta"
                                  : "activation_gamma",
                  otherwise);
  });
}

Value channels_last_conv(const Call& c) {
  const auto first = [&](std::size_t position) { return move_axis(c.input(position), -1, 1); };
  return move_axis(conv(first(0), first(1), c.optional_input(2), window_of(c), c.integer("group", 1)), 1, -1);
}

/// With a skip and a bias, their sum with x is the second output.
Values group_norm(const Call& c) {
  const int channels = c.flag("channels_last", true) ? -1 : 1;
  Value x = move_axis(c.input(), channels, 1);
  if (const OptionalValue skip = c.optional_input(3))
    x = x + (skip->rank() == 2 ? with_trailing_axes(*skip, x.rank() - 2) : move_axis(*skip, channels, 1));
  x = add_channel_bias(x, c.optional_input(4));
  Value y = ops::group_norm(x, c.integer("groups"), {c.input(1), c.input(2)}, c.real("epsilon", 1e-5F));
  if (c.flag("activation")) y = ops::map(Fn::silu, {y});
  return {move_axis(y, 1, channels), move_axis(x, 1, channels)};
}

Value bias_split_gelu(const Call& c) {
  const Values halves = split_evenly(c.input(0) + c.input(1), -1, 2);
  return halves[0] * ops::map(Fn::gelu, {halves[1]});
}

/// Each row of the bias serves neighbouring rows of x if the broadcast is inner, and otherwise they take turns.
Value bias_softmax(const Call& c) {
  const Value x = c.input(0);
  const Expr width = product(x.sizes(x.axis(c.integer("axis", 1)), x.rank()));
  const Value bias = reshape(c.input(1), {-1, width});
  const Value scores = c.flag("is_inner_broadcast") ? reshape(x, {bias.size(0), -1, width}) + unsqueeze(bias, {1})
                                                    : reshape(x, {-1, bias.size(0), width}) + bias;
  return reshape(softmax(scores, -1), x.shape());
}

}  // namespace

void add_microsoft_layers(OperatorTable& table) {
  table.add("com.microsoft.BiasAdd", [](const Call& c) { return c.input(0) + c.input(1) + c.input(2); });
  table.add("com.microsoft.BiasSoftmax", bias_softmax);
  table.add("com.microsoft.BiasSplitGelu", bias_split_gelu);
  table.add("com.microsoft.FusedConv", fused_conv);
  table.add("com.microsoft.FusedGemm", fused_gemm);
  table.add("com.microsoft.GroupNorm", group_norm);
  table.add("com.microsoft.NhwcConv", channels_last_conv);
  table.add("com.microsoft.SkipGroupNorm", group_norm);
}

}  // namespace isobit::onnx
