#include "ops/recurrent.hpp"

#include "ops/control.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/linear.hpp"

namespace isobit::ops {
namespace {

/// The next state, hidden part first, from one step's projected input and the state.
using Cell = std::function<Values(Body&, Value projected, const Values& state)>;

Value initial(const RecurrentLayer& layer, const OptionalValue& given) {
  const Shape shape{layer.input.size(1), layer.hidden_weights.size(1)};
  return given ? broadcast(*given, shape) : full(layer.input.builder(), layer.input.dtype(), shape, 0);
}

/// The contribution of `hidden` to `count` gates from `first` on, in at least float32.
Value recurrent_part(Body& body, const RecurrentLayer& layer, Value hidden, int first, int count) {
  const auto gates = [&](Value all) {
    const Expr& size = layer.hidden_weights.size(1);
    return narrow(body.capture(all), 0, body.capture(size) * first, body.capture(size) * count);
  };
  return widen(gemm(hidden, transpose(gates(layer.hidden_weights)),
                    layer.hidden_bias ? OptionalValue(gates(*layer.hidden_bias)) : std::nullopt));
}

Recurrence recur(const RecurrentLayer& layer, int gates, const Values& start, const Cell& cell) {
  layer.input.expect_rank(3, 3);
  Builder& builder = layer.input.builder();
  builder.require_equal(layer.hidden_weights.size(0), layer.hidden_weights.size(1) * gates,
                        "the recurrent weights do not fit the gates");
  const auto in_order = [&](Value x) {
    return !layer.reverse ? x : layer.lengths ? reverse_prefixes(x, *layer.lengths, 1, 0) : flip(x, 0);
  };
  const Value projected = gemm(in_order(layer.input), transpose(layer.input_weights), layer.input_bias);
  const Step done = repeat(builder, layer.input.size(0), start, [&](Body& body, Value time, const Values& state) {
    Values next = cell(body, widen(take(body.capture(projected), time, 0)), state);
    for (Value& part : next) part = cast(part, layer.input.dtype());
    if (!layer.lengths) return Step{.state = next, .slices = {next[0]}};
    const Value running = unsqueeze(less(time, cast(body.capture(*layer.lengths), DType::i64)), {1});
    Step step{.slices = {select(running, next[0], 0)}};
    for (std::size_t i = 0; i < next.size(); ++i) step.state.push_back(select(running, next[i], state[i]));
    return step;
  });
  return {in_order(done.slices[0]), done.state};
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
    const Values in = split_evenly(projected, 1, 3);
    const Values back = split_evenly(recurrent_part(body, layer, hidden, 0, at_once), 1, at_once);
    const Value update = cell.gate(in[0] + back[0]);
    const Value reset = cell.gate(in[1] + back[1]);
    const Value remembered =
        cell.reset_after ? reset * back[2] : recurrent_part(body, layer, cast(reset * hidden, hidden.dtype()), 2, 1);
    return Values{(1 - update) * cell.candidate(in[2] + remembered) + update * hidden};
  });
}

Recurrence lstm(const RecurrentLayer& layer, const LstmCell& cell) {
  return recur(
      layer, 4, {initial(layer, layer.hidden), initial(layer, cell.cell)},
      [&](Body& body, Value projected, const Values& state) {
        const Values sums = split_evenly(projected + recurrent_part(body, layer, state[0], 0, 4), 1, 4);
        const auto gate = [&](int which, Value memory) {
          if (!cell.peepholes) return cell.gate(sums[which]);
          return cell.gate(sums[which] + split_evenly(body.capture(*cell.peepholes), 0, 3)[which] * widen(memory));
        };
        const Value input = gate(0, state[1]);
        const Value memory =
            (cell.coupled ? 1 - input : gate(2, state[1])) * state[1] + input * cell.candidate(sums[3]);
        return Values{gate(1, memory) * cell.output(memory), memory};
      });
}

}  // namespace isobit::ops
