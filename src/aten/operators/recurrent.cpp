// Recurrent networks of several layers, in one or both directions.
#include "ops/recurrent.hpp"

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/elementwise.hpp"
#include "ops/layout.hpp"

namespace isobit::aten {
namespace {

/// Runs one layer. An LSTM is given its first cell.
using Run = ops::Recurrence (*)(const ops::RecurrentLayer& layer, const OptionalValue& cell);

Value sigmoid(Value x) { return ops::map(Fn::sigmoid, {x}); }
Value tanh(Value x) { return ops::map(Fn::tanh, {x}); }

/// `gates` lists PyTorch's gates in the order that `run` takes.
Values network(const Call& c, const Values& start, const Ints& gates, Run run) {
  if (c.flag("train") && c.real("dropout") != 0) fail("it has dropout");
  const Values parameters = c.tensors("params");
  const std::int64_t directions = c.flag("bidirectional") ? 2 : 1;
  const std::int64_t count = c.integer("num_layers") * directions;
  const std::int64_t each = c.flag("has_biases") ? 4 : 2;
  if (std::ssize(parameters) != count * each) fail("it has projections");
  const auto parameter = [&](std::int64_t first, std::int64_t which) {
    Values both;
    for (std::int64_t i = first; i < first + directions; ++i) {
      const Values parts = split_evenly(parameters[i * each + which], 0, std::ssize(gates));
      Values ordered;
      for (const std::int64_t gate : gates) ordered.push_back(parts[gate]);
      both.push_back(concat(ordered, 0));
    }
    return stack(both, 0);
  };

  const int time_axis = c.flag("batch_first") ? 1 : 0;
  Value x = move_axis(c.tensor(), time_axis, 0);
  std::vector<Values> last(start.size());
  for (std::int64_t i = 0; i < count; i += directions) {
    ops::RecurrentLayer layer{.input = x,
                              .input_weights = parameter(i, 0),
                              .hidden_weights = parameter(i, 1),
                              .hidden = narrow(start[0], 0, i, directions)};
    if (directions == 2) layer.reversed.push_back(true);
    if (each == 4) {
      layer.input_bias = parameter(i, 2);
      layer.hidden_bias = parameter(i, 3);
    }
    const ops::Recurrence done =
        run(layer, start.size() == 2 ? OptionalValue(narrow(start[1], 0, i, directions)) : std::nullopt);
    for (std::size_t part = 0; part < last.size(); ++part) last[part].push_back(done.state[part]);
    x = reshape_axes(move_axis(done.outputs, 1, 2), 2, 4, {directions * done.outputs.size(3)});
  }
  Values results{move_axis(x, 0, time_axis)};
  for (const Values& states : last) results.push_back(concat(states, 0));
  return results;
}

template <Value (*activation)(Value)>
Values plain(const Call& c) {
  return network(c, {c.tensor("hx")}, {0},
                 [](const ops::RecurrentLayer& layer, const OptionalValue&) { return rnn(layer, activation); });
}

}  // namespace

void add_recurrent(OperatorTable& table) {
  table.add("rnn_tanh.input", plain<tanh>);
  table.add("rnn_relu.input", plain<ops::relu>);
  table.add("gru.input", [](const Call& c) {
    return network(c, {c.tensor("hx")}, {1, 0, 2}, [](const ops::RecurrentLayer& layer, const OptionalValue&) {
      return gru(layer, {.gate = sigmoid, .candidate = tanh, .reset_after = true});
    });
  });
  table.add("lstm.input", [](const Call& c) {
    return network(c, c.tensors("hx"), {0, 3, 1, 2}, [](const ops::RecurrentLayer& layer, const OptionalValue& cell) {
      return lstm(layer, {.gate = sigmoid, .candidate = tanh, .output = tanh, .cell = cell});
    });
  });
}

}  // namespace isobit::aten
