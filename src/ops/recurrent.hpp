// One direction of a recurrent layer, as a loop over time.
#pragma once

#include <functional>

#include "ops/value.hpp"

namespace isobit::ops {

using Activation = std::function<Value(Value)>;

struct RecurrentLayer {
  Value input;                                // [time, batch, features]
  Value input_weights;                        // [gates * size, features]
  Value hidden_weights;                       // [gates * size, size]
  OptionalValue input_bias{}, hidden_bias{};  // [gates * size]
  OptionalValue hidden{};                     // [batch, size]; zeros by default
  /// Per sample. Past its length, a sample's state stays and its output is zero.
  OptionalValue lengths{};
  bool reverse = false;
};

struct Recurrence {
  Value outputs;  // [time, batch, size]
  Values state;   // the last hidden state, and an LSTM's last cell
};

Recurrence rnn(const RecurrentLayer& layer, const Activation& activation);

/// The gates are ordered update, reset, candidate.
struct GruCell {
  Activation gate, candidate;
  /// The reset gate applies to the product with the hidden weights, as in PyTorch, and not to the state before it.
  bool reset_after = false;
};
Recurrence gru(const RecurrentLayer& layer, const GruCell& cell);

/// The gates are ordered input, output, forget, candidate.
struct LstmCell {
  Activation gate, candidate, output;
  OptionalValue cell{};       // [batch, size]; zeros by default
  OptionalValue peepholes{};  // [3 * size]
  /// The forget gate is 1 minus the input gate.
  bool coupled = false;
};
Recurrence lstm(const RecurrentLayer& layer, const LstmCell& cell);

}  // namespace isobit::ops
