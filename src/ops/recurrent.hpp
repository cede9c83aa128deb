// A recurrent layer, as one loop over time for all its directions.
#pragma once

#include <functional>

#include "ops/value.hpp"

namespace isobit::ops {

using Activation = std::function<Value(Value)>;

struct RecurrentLayer {
  Value input;                                // [time, batch, features]
  Value input_weights;                        // [directions, gates * size, features]
  Value hidden_weights;                       // [directions, gates * size, size]
  OptionalValue input_bias{}, hidden_bias{};  // [directions, gates * size]
  OptionalValue hidden{};                     // [directions, batch, size]; zeros by default
  /// Per sample. Past its length, a sample's state stays and its output is zero.
  OptionalValue lengths{};
  /// By direction, whether it starts at the end.
  std::vector<bool> reversed{false};
  /// The input, and each direction's hidden state at each time, are rounded to 8 bits before their products.
  bool quantises_operands = false;
};

struct Recurrence {
  Value outputs;  // [time, directions, batch, size]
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
  OptionalValue cell{};       // [directions, batch, size]; zeros by default
  OptionalValue peepholes{};  // [directions, 3 * size]
  /// The forget gate is 1 minus the input gate.
  bool coupled = false;
};
Recurrence lstm(const RecurrentLayer& layer, const LstmCell& cell);

}  // namespace isobit::ops
