#include "ops/recurrent.hpp"

#include <algorithm>
#include <cctype>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "onnx/operators/quantisation.hpp"
#include "ops/elementwise.hpp"
#include "ops/layout.hpp"
#include "ops/quantisation.hpp"

namespace isobit::onnx {
namespace {

using ops::Activation;

/// Hands out a node's activations in order. Each takes from the lists of alphas and betas only what it needs.
class Activations {
 public:
  explicit Activations(const Call& c)
      : names_(c.texts("activations")),
        alphas_(c.reals("activation_alpha")),
        betas_(c.reals("activation_beta")),
        limit_(c.real("clip", ops::kInfinity)),
        named_(!names_.empty()) {}

  /// If so, the first direction's serve both.
  [[nodiscard]] bool are_alike_in_both_directions() const {
    const auto middle = names_.begin() + std::ssize(names_) / 2;
    return alphas_.empty() && betas_.empty() && std::equal(names_.begin(), middle, middle, names_.end());
  }

  /// The next one, applied after the node's clip.
  Activation next(std::string_view usual) {
    if (limit_ == ops::kInfinity) return next_unclipped(usual);
    return [function = next_unclipped(usual), limit = limit_](Value x) { return function(clamp(x, -limit, limit)); };
  }

  Activation next_unclipped(std::string_view usual) {
    if (named_ && names_.empty()) fail("there are too few activations. List those of each direction in turn.");
    std::string name(take(names_, usual));
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
    if (name == "relu") return ops::relu;
    if (name == "tanh") return [](Value x) { return ops::map(Fn::tanh, {x}); };
    if (name == "sigmoid") return [](Value x) { return ops::map(Fn::sigmoid, {x}); };
    if (name == "softsign") return ops::softsign;
    if (name == "softplus") return ops::softplus;
    if (name == "leakyrelu") return [a = take(alphas_, 0.01)](Value x) { return leaky_relu(x, a); };
    if (name == "thresholdedrelu") return [a = take(alphas_, 1.0)](Value x) { return thresholded_relu(x, a); };
    if (name == "elu") return [a = take(alphas_, 1.0)](Value x) { return elu(x, a); };
    if (name == "affine") return [a = take(alphas_, 1.0), b = take(betas_, 0.0)](Value x) { return x * a + b; };
    if (name == "scaledtanh")
      return [a = take(alphas_, 1.0), b = take(betas_, 1.0)](Value x) { return ops::map(Fn::tanh, {x * b}) * a; };
    if (name == "hardsigmoid")
      return [a = take(alphas_, 0.2), b = take(betas_, 0.5)](Value x) { return hard_sigmoid(x, a, b); };
    reject("the activation '{}' is unknown", name);
  }

 private:
  template <class T>
  static T take(std::vector<T>& list, T otherwise) {
    if (list.empty()) return otherwise;
    const T first = list.front();
    list.erase(list.begin());
    return first;
  }

  proto::Names names_;
  std::vector<double> alphas_, betas_;
  double limit_;
  bool named_;
};

/// The part of a node's inputs that some of its directions take.
struct Directions {
  const Call& call;
  std::int64_t first, count;
  bool batch_first;

  [[nodiscard]] Value part(Value x, int axis = 0) const { return narrow(move_axis(x, axis, 0), 0, first, count); }
  [[nodiscard]] OptionalValue parameter(std::size_t position, int axis = 0) const {
    return call.has_input(position) ? OptionalValue(part(call.input(position), axis)) : std::nullopt;
  }
  [[nodiscard]] OptionalValue state(std::size_t position) const { return parameter(position, batch_first ? 1 : 0); }
};

using Cell = ops::Recurrence (*)(const ops::RecurrentLayer&, const Directions&, Activations&);

/// The input or the hidden weights. Quantised ones lie transposed, and their scales and zero points come last.
Value weights_of(const Call& c, std::size_t position, bool are_quantised) {
  if (!are_quantised) return c.input(position);
  const auto parameter = [&](std::size_t offset) {
    const Value given = c.input(6 + 2 * position + offset);
    return reshape(given, {given.size(0), -1, 1});
  };
  return dequantise(transpose(c.input(position)), {parameter(0), parameter(1)}, c.input().dtype());
}

template <Cell Run, bool kQuantised = false>
Values recurrent(const Call& c) {
  c.ignore({"hidden_size"});
  if (kQuantised) note_shared_scale(c);
  const bool batch_first = c.flag("layout");
  const auto reversed = c.choice<std::vector<bool>>(
      "direction", {{"forward", {false}}, {"reverse", {true}}, {"bidirectional", {false, true}}});
  c.builder().require_equal(c.input(1).size(0), std::ssize(reversed),
                            "the number of directions in the weights does not fit the attribute 'direction'");
  Activations activations(c);
  const std::int64_t together = activations.are_alike_in_both_directions() ? std::ssize(reversed) : 1;
  std::vector<Values> parts;
  for (std::int64_t first = 0; first < std::ssize(reversed); first += together) {
    const Directions directions{c, first, together, batch_first};
    ops::RecurrentLayer layer{.input = move_axis(c.input(0), batch_first ? 1 : 0, 0),
                              .input_weights = directions.part(weights_of(c, 1, kQuantised)),
                              .hidden_weights = directions.part(weights_of(c, 2, kQuantised)),
                              .hidden = directions.state(5),
                              .lengths = c.optional_input(4),
                              .reversed = {reversed.begin() + first, reversed.begin() + first + together},
                              .quantises_operands = kQuantised};
    if (const OptionalValue biases = directions.parameter(3)) {
      const Values halves = split_evenly(*biases, 1, 2);
      layer.input_bias = halves[0];
      layer.hidden_bias = halves[1];
    }
    const ops::Recurrence made = Run(layer, directions, activations);
    parts.resize(1 + made.state.size());
    parts[0].push_back(made.outputs);
    for (std::size_t i = 0; i < made.state.size(); ++i) parts[1 + i].push_back(made.state[i]);
  }
  Values outputs;
  for (const Values& directions : parts) {
    const Value both = concat(directions, -3);
    outputs.push_back(batch_first ? move_axis(both, -2, 0) : both);
  }
  return outputs;
}

ops::Recurrence rnn(const ops::RecurrentLayer& layer, const Directions& /*directions*/, Activations& activations) {
  return ops::rnn(layer, activations.next("Tanh"));
}

ops::Recurrence gru(const ops::RecurrentLayer& layer, const Directions& directions, Activations& activations) {
  return ops::gru(layer,
                  {activations.next("Sigmoid"), activations.next("Tanh"), directions.call.flag("linear_before_reset")});
}

ops::Recurrence lstm(const ops::RecurrentLayer& layer, const Directions& directions, Activations& activations) {
  return ops::lstm(layer, {activations.next("Sigmoid"), activations.next("Tanh"), activations.next_unclipped("Tanh"),
                           directions.state(6), directions.parameter(7), directions.call.flag("input_forget")});
}

}  // namespace

void add_recurrent(OperatorTable& table) {
  table.add("GRU", recurrent<gru>, "One loop over time for both directions, unless their activations differ.");
  table.add("LSTM", recurrent<lstm>, "One loop over time for both directions, unless their activations differ.");
  table.add("RNN", recurrent<rnn>, "One loop over time for both directions, unless their activations differ.");
  table.add("com.microsoft.DynamicQuantizeLSTM", recurrent<lstm, true>, "The products with the state are in floats.");
}

}  // namespace isobit::onnx
