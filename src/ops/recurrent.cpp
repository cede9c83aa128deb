#include "ops/recurrent.hpp"

#include "ops/control.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"
#include "ops/quantisation.hpp"

namespace isobit::ops {
namespace {

/// The next state, hidden part first, from one step's projected input and the state.
using Cell = std::function<Values(Body&, Value projected, const Values& state)>;

Value initial(const RecurrentLayer& layer, const OptionalValue& given) {
  layer.input.expect_rank(3, 3);
  layer.input_weights.expect_rank(3, 3);
  layer.hidden_weights.expect_rank(3, 3);
  const Shape shape{std::ssize(layer.reversed), layer.input.size(1), layer.hidden_weights.size(2)};
  return given ? broadcast(*given, shape) : full(layer.input.builder(), layer.input.dtype(), shape, 0);
}

/// The contribution of `hidden` to `count` gates from `first` on, in at least float32.
Value recurrent_part(Body& body, const RecurrentLayer& layer, Value hidden, int first, int count) {
  const auto gates = [&](Value all) {
    const Expr& size = layer.hidden_weights.size(2);
    return narrow(body.capture(all), 1, body.capture(size) * first, body.capture(size) * count);
  };
  if (layer.quantises_operands) hidden = rounded_to_bytes(hidden, 1);
  return widen(gemm(hidden, transpose(gates(layer.hidden_weights)),
                    layer.hidden_bias ? OptionalValue(unsqueeze(gates(*layer.hidden_bias), {1})) : std::nullopt));
}

/// What the input gives to the gates, by one product for all times and directions: [time, batch, directions, gates *
/// size].
Value project(const RecurrentLayer& layer) {
  const auto joined = [](Value x) { return reshape_axes(x, 0, 2, {x.size(0) * x.size(1)}); };
  const Value input = layer.quantises_operands ? rounded_to_bytes(layer.input) : layer.input;
  const Value all = gemm(input, transpose(joined(layer.input_weights)),
                         layer.input_bias ? OptionalValue(joined(*layer.input_bias)) : std::nullopt);
  return reshape_axes(all, 2, 3, layer.input_weights.sizes(0, 2));
}

/// Whether a turn's time lies within each sample's length: [turn, directions, batch, 1].
Value within_lengths(const RecurrentLayer& layer, Value lengths) {
  const Value time = iota(lengths.builder(), layer.input.size(0), 2);
  Values times;
  for (const bool is_reversed : layer.reversed) times.push_back(is_reversed ? flip(time, 0) : time);
  return unsqueeze(less(concat(times, 1), cast(lengths, DType::i64)), {3});
}

Recurrence recur(const RecurrentLayer& layer, int gates, const Values& start, const Cell& cell) {
  Builder& builder = layer.input.builder();
  builder.require_equal(layer.hidden_weights.size(1), layer.hidden_weights.size(2) * gates,
                        "the recurrent weights do not fit the gates");
  const auto directions = std::ssize(layer.reversed);
  const Value projected = project(layer);
  const Step done = repeat(builder, projected.size(0), start, [&](Body& body, Value turn, const Values& state) {
    const Value all = body.capture(projected);
    Values rows;
    for (std::int64_t i = 0; i < directions; ++i)
      rows.push_back(take(pick(all, 2, i), layer.reversed[i] ? (all.size(0) - 1) - turn : turn, 0));
    Values next = cell(body, widen(stack(rows, 0)), state);
    for (Value& part : next) part = cast(part, layer.input.dtype());
    if (!layer.lengths) return Step{.state = next, .slices = {next[0]}};
    const Value running = take(body.capture(within_lengths(layer, *layer.lengths)), turn, 0);
    Step step{.slices = {select(running, next[0], 0)}};
    for (std::size_t i = 0; i < next.size(); ++i) step.state.push_back(select(running, next[i], state[i]));
    return step;
  });
  Values outputs = split_evenly(done.slices[0], 1, directions);
  for (std::int64_t i = 0; i < directions; ++i) {
    if (layer.reversed[i]) outputs[i] = flip(outputs[i], 0);
  }
  return {concat(outputs, 1), done.state};
}

}  // namespace

Recurrence rnn(const RecurrentLayer& layer, const Activation& activation) {
  return recur(layer, 1, {initial(layer, layer.hidden)}, [&](Body& body, Value projected, const Values& state) {
    return Values{activation(projected + recurrent_part(body, layer, state[0], 0, 1))};
  });
}

Recurrence gru(const RecurrentLayer& layer, const GruCell& cell) {
  return recur(layer, 3, {initial(layer, layer.hidden)}, [&](Body& body, Value projected, const Values& state) {
    const Value hidden = state[0];
    const int at_once = cell.reset_after ? 3 : 2;
    const Values in = split_evenly(projected, -1, 3);
    const Values back = split_evenly(recurrent_part(body, layer, hidden, 0, at_once), -1, at_once);
    const Value update = cell.gate(in[0] + back[0]);
    const Value reset = cell.gate(in[1] + back[1]);
    const Value remembered =
        cell.reset_after ? reset * back[2] : recurrent_part(body, layer, cast(reset * hidden, hidden.dtype()), 2, 1);
    return Values{(1 - update) * cell.candidate(in[2] + remembered) + update * hidden};
  });
}

Recurrence lstm(const RecurrentLayer& layer, const LstmCell& cell) {
  return recur(layer, 4, {initial(layer, layer.hidden), initial(layer, cell.cell)},
               [&](Body& body, Value projected, const Values& state) {
                 const Values sums = split_evenly(projected + recurrent_part(body, layer, state[0], 0, 4), -1, 4);
                 const auto gate = [&](int which, Value memory) {
                   if (!cell.peepholes) return cell.gate(sums[which]);
                   const Values peepholes = split_evenly(unsqueeze(body.capture(*cell.peepholes), {1}), -1, 3);
                   return cell.gate(sums[which] + peepholes[which] * widen(memory));
                 };
                 const Value input = gate(0, state[1]);
                 const Value memory =
                     (cell.coupled ? 1 - input : gate(2, state[1])) * state[1] + input * cell.candidate(sums[3]);
                 return Values{gate(1, memory) * cell.output(memory), memory};
               });
}

}  // namespace isobit::ops
