#include "ops/control.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "base/text.hpp"
#include "onnx/operators.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

constexpr std::int64_t kMostUnrolled = 1 << 12;

Values tensors_of(const Items& items) {
  Values values;
  for (const Item& item : items) values.push_back(as_tensor(item));
  return values;
}

std::optional<std::int64_t> known_scalar(Value x) {
  const std::optional<Shape> known = known_elements(reshape(x, {}));
  return known ? known->front().constant() : std::nullopt;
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

/// A Loop node. Its body takes the iteration, the condition and the carried values, and returns the condition, the
/// carried values and the slices to stack.
class Loop {
 public:
  explicit Loop(const Call& c) : c_(c), body_(c.graph("body")) {
    if (!c.has_input(0) && !c.has_input(1))
      reject("the loop has neither a trip count nor a condition, and would never end");
    if (c.items().size() > 2) carried_.assign(c.items().begin() + 2, c.items().end());
    if (body_.outputs.size() <= carried_.size()) reject("the loop's body has too few outputs");
  }

  /// Sequences and optionals exist only while the model is read, so a loop that carries them is unrolled if it can be.
  [[nodiscard]] Items translate() const {
    const bool only_tensors =
        std::ranges::all_of(carried_, [](const Item& item) { return std::holds_alternative<Value>(item); });
    if (std::optional<Items> results = only_tensors ? std::nullopt : unrolled()) return *results;
    return rolled();
  }

 private:
  Items run_body(ops::Body* body, Value iteration, Items carried) const {
    carried.insert(carried.begin(), {iteration, ops::full(iteration.builder(), DType::boolean, {}, 1)});
    return body != nullptr ? Scope(c_.scope(), body, iteration).run(body_, carried)
                           : c_.scope().run_inlined(body_, carried, iteration);
  }

  [[nodiscard]] std::optional<Items> unrolled() const {
    const std::int64_t count = c_.has_input(0) ? known_scalar(c_.input(0)).value_or(0) : 0;
    if (count < 1 || count > kMostUnrolled) return std::nullopt;
    OptionalValue proceed = c_.optional_input(1);
    Items carried = carried_;
    std::vector<Values> slices(body_.outputs.size() - 1 - carried.size());
    const double& expanded = c_.scope().translation().expanded_nodes;
    for (std::int64_t i = 0; i < count; ++i) {
      if (proceed && known_scalar(*proceed) != 1) return std::nullopt;
      const double before = expanded;
      for (Item& item : carried) {
        if (auto* value = std::get_if<Value>(&item)) *value = inlined_parameter(inlined_result(*value));
      }
      const Items results = run_body(nullptr, inlined_parameter(ops::full(c_.builder(), DType::i64, {}, i)), carried);
      if (proceed) proceed = as_tensor(results[0]);
      // Looking ahead refuses nested loops at once, and not after all the work that the limit allows.
      if (!proceed || known_scalar(*proceed) == 1)
        kExpandedNodeLimit.check(before + (expanded - before) * static_cast<double>(count - i));
      std::copy_n(results.begin() + 1, carried.size(), carried.begin());
      for (std::size_t k = 0; k < slices.size(); ++k) slices[k].push_back(as_tensor(results[1 + carried.size() + k]));
    }
    for (const Values& parts : slices) carried.emplace_back(stack(parts, 0));
    for (Item& item : carried) item = with_each_tensor(std::move(item), ops::inlined_result);
    return carried;
  }

  /// What the body appends to a carried sequence becomes one more slice.
  ops::Step step(ops::Body& body, Value iteration, const Values& state) const {
    Items inputs;
    auto next = state.begin();
    for (const Item& item : carried_) {
      inputs.push_back(std::holds_alternative<Value>(item) ? Item(*next++) : Item(Sequence{.carried_as = &item}));
    }
    const Items results = run_body(&body, iteration, inputs);
    ops::Step made;
    if (c_.has_input(1)) made.proceed = as_tensor(results[0]);
    for (std::size_t i = 0; i < carried_.size(); ++i) {
      const auto* sequence = std::get_if<Sequence>(&results[1 + i]);
      if (std::holds_alternative<Value>(carried_[i])) {
        made.state.push_back(as_tensor(results[1 + i]));
      } else if (sequence != nullptr && sequence->carried_as == &carried_[i] && !sequence->tensors.empty()) {
        made.slices.push_back(stack(sequence->tensors, 0));
      } else {
        fail("a loop of unknown length may only append to a sequence. Export the model with a fixed trip count.");
      }
    }
    for (std::size_t i = 1 + carried_.size(); i < results.size(); ++i) made.slices.push_back(as_tensor(results[i]));
    return made;
  }

  [[nodiscard]] Items rolled() const {
    Values start;
    for (const Item& item : carried_) {
      if (!std::holds_alternative<Sequence>(item)) start.push_back(as_tensor(item));
    }
    const ops::Step done = ops::loop(
        c_.optional_input(1).value_or(ops::full(c_.builder(), DType::boolean, {}, 1)), c_.optional_input(0), start,
        [this](ops::Body& body, Value iteration, const Values& state) { return step(body, iteration, state); });
    Items results;
    auto state = done.state.begin();
    auto slice = done.slices.begin();
    for (const Item& item : carried_) {
      const auto* before = std::get_if<Sequence>(&item);
      if (before == nullptr) {
        results.emplace_back(*state++);
        continue;
      }
      const Value appended = reshape_axes(*slice++, 0, 2, {-1});
      results.emplace_back(Sequence{.stacked = before->is_list() && before->tensors.empty()
                                                   ? appended
                                                   : ops::concat({before->as_stack(), appended}, 0)});
    }
    results.insert(results.end(), slice, done.slices.end());
    return results;
  }

  const Call& c_;
  const proto::Graph& body_;
  Items carried_;
};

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
  if (c.has_input(0)) fail("sequence_lens is not supported. Convert the model to opset 9 or later.");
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
  table.add(
      "Loop", [](const Call& c) { return Loop(c).translate(); },
      "Carried tensors may change their sizes, but not their rank. A run fails if collected ones change their shape.");
  table.add("Scan", scan, "No `sequence_lens` (opset 8).");
}

}  // namespace isobit::onnx
