#include "ops/control.hpp"

#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

Values tensors_of(const Items& items) {
  Values values;
  for (const Item& item : items) values.push_back(as_tensor(item));
  return values;
}

const proto::Graph& side_of(const Call& c, bool condition) {
  return c.graph(condition ? "then_branch" : "else_branch");
}

Items inlined_branch(const Call& c, bool condition) {
  Items results = c.scope().run_inlined(side_of(c, condition), {});
  for (Item& item : results) item = with_each_tensor(std::move(item), ops::inlined_result);
  return results;
}

Items branch(const Call& c) {
  c.ignore({"then_branch", "else_branch"});
  const std::optional<Shape> known = known_elements(reshape(c.input(), {}));
  if (known && known->front().constant()) return inlined_branch(c, known->front() != 0);
  std::optional<bool> dead;
  const auto build = [&](bool condition) {
    return [&c, &dead, condition](ops::Body& body) {
      try {
        return tensors_of(Scope(c.scope(), &body).run(side_of(c, condition), {}));
      } catch (const Rejection&) {
        dead = condition;
        throw;
      }
    };
  };
  try {
    const Values results = ops::branch(c.input(), build(true), build(false));
    return {results.begin(), results.end()};
  } catch (const Error& error) {
    Translation& translation = c.scope().translation();
    if (known) {
      const std::string otherwise = "the sizes choose a branch that does not fit the rest of the model";
      return inlined_branch(c, c.scope().decide(known->front(), otherwise));
    }
    translation.met_dead_branch = translation.met_dead_branch || dead;
    if (!dead || !translation.allows_dead_branches) throw;
    // As in a model that serves two sample rates, built for the length of one.
    const std::string problem = valid_utf8(error.what());
    const Expr taken = c.sizes(c.input(), {0, 1}).at(0);
    c.builder().require_equal(taken, *dead ? 0 : 1, "the inputs choose a branch that cannot run: " + problem);
    c.note("a run fails if it takes the branch with " + problem);
    return inlined_branch(c, !*dead);
  }
}

/// Runs a Scan's body over the first axis of the scanned inputs, which follow the state. `outer` is where they live.
Values scan_rows(const Call& c, Scope& outer, const Values& inputs) {
  const std::int64_t scanned = ops::in_range(c.integer("num_scan_inputs"), 1, std::ssize(inputs), "num_scan_inputs");
  const auto rows = inputs.end() - scanned;
  for (auto input = rows; input != inputs.end(); ++input)
    outer.builder().require_equal(input->size(0), rows->size(0), "the scanned inputs differ in length");
  ops::Step done =
      ops::repeat(outer.builder(), rows->size(0), {inputs.begin(), rows},
                  [&](ops::Body& body, Value iteration, const Values& state) {
                    Items arguments(state.begin(), state.end());
                    for (auto input = rows; input != inputs.end(); ++input)
                      arguments.emplace_back(take(body.capture(*input), iteration, 0));
                    const Values results = tensors_of(Scope(outer, &body, iteration).run(c.graph("body"), arguments));
                    if (results.size() < state.size()) reject("the scan's body has too few outputs");
                    const auto slices = results.begin() + std::ssize(state);
                    return ops::Step{.state = {results.begin(), slices}, .slices = {slices, results.end()}};
                  });
  done.state.insert(done.state.end(), done.slices.begin(), done.slices.end());
  return done.state;
}

std::int64_t entry(const Ints& list, std::int64_t position) {
  return position >= 0 && position < std::ssize(list) ? list[position] : 0;
}

/// In opset 8 every input has a batch axis, and each sample is scanned on its own.
Values batched_scan(const Call& c) {
  if (c.has_input(0))
    fail("sequence_lens is not supported. Convert the model to opset 9 or later with onnx.version_converter.");
  const Values inputs = c.inputs(1);
  const std::int64_t states = std::ssize(inputs) - ops::positive(c.integer("num_scan_inputs"), "num_scan_inputs");
  const auto one_sample = [&](ops::Body& body, Value sample, const Values&) {
    Values rows;
    for (const Value input : inputs) {
      const Value row = take(body.capture(input), sample, 0);
      rows.push_back(entry(c.integers("directions"), std::ssize(rows) - states) != 0 ? flip(row, 0) : row);
    }
    Scope inside(c.scope(), &body, sample);
    return ops::Step{.slices = scan_rows(c, inside, rows)};
  };
  return ops::repeat(c.builder(), c.input(1).size(0), {}, one_sample).slices;
}

Values scan(const Call& c) {
  if (c.opset() < 9) return batched_scan(c);
  c.ignore({"scan_output_axes", "scan_output_directions"});
  Values inputs = c.inputs();
  const std::int64_t states =
      std::ssize(inputs) - ops::in_range(c.integer("num_scan_inputs"), 1, std::ssize(inputs), "num_scan_inputs");
  for (std::int64_t i = states; i < std::ssize(inputs); ++i) {
    inputs[i] = move_axis(inputs[i], entry(c.integers("scan_input_axes"), i - states), 0);
    if (entry(c.integers("scan_input_directions"), i - states) != 0) inputs[i] = flip(inputs[i], 0);
  }
  Values outputs = scan_rows(c, c.scope(), inputs);
  for (std::int64_t i = states; i < std::ssize(outputs); ++i) {
    if (entry(c.integers("scan_output_directions"), i - states) != 0) outputs[i] = flip(outputs[i], 0);
    outputs[i] = move_axis(outputs[i], 0, entry(c.integers("scan_output_axes"), i - states));
  }
  return outputs;
}

}  // namespace

void add_control(OperatorTable& table) {
  table.add(
      "If", branch,
      "Inlined if the condition is known. If it depends on data, the results are tensors of the same rank in both "
      "branches; if on sizes, they may make [variants](#ranks-that-depend-on-sizes).");
  table.add("Scan", scan, "No `sequence_lens` (opset 8).");
}

}  // namespace isobit::onnx
