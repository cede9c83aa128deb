#include "ops/control.hpp"

#include <algorithm>
#include <limits>
#include <span>
#include <unordered_set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "ops/layout.hpp"
#include "ops/sizes.hpp"

namespace isobit::ops {
namespace {

std::vector<ir::Id> ids_of(const Values& values) {
  std::vector<ir::Id> ids;
  for (const Value value : values) ids.push_back(value.id());
  return ids;
}

/// Whether the values of an input, or of what a body takes or returns, reach x.
bool depends_on_inputs(Value x) {
  std::unordered_set<ir::Id> seen{x.id()};
  for (std::vector<ir::Id> pending{x.id()}; !pending.empty();) {
    const ir::Node& node = x.builder()[pending.back()];
    pending.pop_back();
    if (node.op == ir::Op::input || node.op == ir::Op::copy || ir::is_on_host(node.op)) return true;
    for (const ir::Id input : node.inputs) {
      if (seen.insert(input).second) pending.push_back(input);
    }
  }
  return false;
}

/// A tensor without elements that carries sizes across the edge of a body.
Value size_carrier(Builder& builder, const Shape& sizes) { return full(builder, DType::u8, joined({0}, sizes), 0); }

/// Gives a result's axes the outer sizes that they are known to have, in place of new symbols.
Value with_known_sizes(Value result, const std::vector<std::optional<Expr>>& known) {
  Shape shape = result.shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = known[axis].value_or(shape[axis]);
  return reshape(result, shape);
}

std::vector<std::optional<Expr>> outside_sizes(const Body& body, const Shape& shape) {
  std::vector<std::optional<Expr>> sizes;
  for (const Expr& size : shape) sizes.push_back(body.outside(size));
  return sizes;
}

/// Marks the axes on which an iteration changes the state. False if there is no new one.
bool find_varying(const Values& before, const Values& after, std::vector<std::vector<bool>>& varying) {
  if (before.size() != after.size())
    reject("a loop's body takes {} values and returns {}", before.size(), after.size());
  bool found = false;
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (before[i].rank() != after[i].rank()) {
      fail("a loop changes a value from {} to {} axes. That is not supported: use another file of this model.",
           before[i].rank(), after[i].rank());
    }
    for (int axis = 0; axis < before[i].rank(); ++axis) {
      if (varying[i][axis] || before[i].size(axis) == after[i].size(axis)) continue;
      varying[i][axis] = found = true;
    }
  }
  return found;
}

/// How often a loop runs that nothing but its limit stops once it has started.
Expr trip_count(Value proceed, Value limit, bool collects) {
  // Only a tensor's axis needs a bound.
  const Bounds bounds{0, collects ? kLargestSize : std::numeric_limits<std::int64_t>::max()};
  const std::optional<Shape> known = known_integers(limit);
  if (known && known_integers(proceed) == Shape{1}) return max(known->front(), 0);
  return to_size(select(proceed, maximum(limit, 0), 0), "turns", bounds);
}

/// The shapes of a body's tensors in the sizes around it, if they all have one.
std::optional<std::vector<Shape>> outside_shapes(const Body& body, const Values& values) {
  std::vector<Shape> shapes;
  for (const Value value : values) {
    Shape& shape = shapes.emplace_back();
    for (const std::optional<Expr>& size : outside_sizes(body, value.shape())) {
      if (!size) return std::nullopt;
      shape.push_back(*size);
    }
  }
  return shapes;
}

Values followed_by(Values front, const Values& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

/// A loop whose body is built, but for what ends it.
struct OpenLoop {
  Body& body;
  Value iteration;
  Values state;
  Step made;
};

Step close_counted(const OpenLoop& loop, Builder& outer, const Expr& count, const std::vector<Shape>& slices) {
  ir::Graph graph = loop.body.finish(followed_by(loop.made.slices, loop.made.state), loop.state, loop.iteration);
  Step result;
  for (const ir::Id id : outer.repeat(count, ids_of(loop.body.arguments()), std::move(graph), slices))
    (result.slices.size() < slices.size() ? result.slices : result.state).emplace_back(outer, id);
  return result;
}

/// `count` is the number of turns, if that is known.
Step close_conditional(const OpenLoop& loop, Value proceed, const OptionalValue& limit,
                       const std::optional<Expr>& count) {
  const auto& [body, iteration, state, made] = loop;
  Builder& outer = proceed.builder();
  const Value going = body.parameter(limit ? proceed & less(0, *limit) : proceed);
  Value again = made.proceed ? reshape(*made.proceed, {}) : full(body.builder(), DType::boolean, {}, 1);
  if (limit) again = again & less(iteration + 1, body.capture(*limit));

  std::vector<std::vector<std::optional<Expr>>> known;
  for (const Value slice : made.slices) {
    known.push_back(outside_sizes(body, joined({0}, slice.shape())));
    known.back()[0] = count;
  }
  for (const Value value : state) known.push_back(outside_sizes(body, value.shape()));
  const std::size_t stacked = made.slices.size();
  ir::Graph graph = body.finish(followed_by(followed_by(made.slices, {again, iteration + 1}), made.state),
                                followed_by({going, iteration}, state));
  const std::vector<ir::Id> results = outer.loop(ids_of(body.arguments()), std::move(graph), std::ssize(made.slices));
  Step result;
  for (std::size_t i = 0; i < known.size(); ++i) {
    const Value value(outer, results[i < stacked ? i : i + 2]);
    (i < stacked ? result.slices : result.state).push_back(with_known_sizes(value, known[i]));
  }
  return result;
}

Step run_loop(Value proceed, const OptionalValue& limit, const Values& state, const StepBuilder& step) {
  Builder& outer = proceed.builder();
  std::vector<std::vector<bool>> varying;
  for (const Value value : state) varying.emplace_back(value.rank());
  for (bool keeps_sizes = true;; keeps_sizes = false) {
    Body body(outer);
    OpenLoop loop{body, body.parameter(full(outer, DType::i64, {}, 0)), {}, {}};
    for (std::size_t i = 0; i < state.size(); ++i) loop.state.push_back(body.parameter(state[i], varying[i]));
    loop.made = step(body, loop.iteration, loop.state);
    if (find_varying(loop.state, loop.made.state, varying)) continue;

    if (!limit || (loop.made.proceed && known_integers(*loop.made.proceed) != Shape{1}))
      return close_conditional(loop, proceed, limit, std::nullopt);
    const Expr count = trip_count(proceed, *limit, !loop.made.slices.empty());
    const std::optional<std::vector<Shape>> slices = outside_shapes(body, loop.made.slices);
    return keeps_sizes && slices ? close_counted(loop, outer, count, *slices)
                                 : close_conditional(loop, proceed, limit, count);
  }
}

}  // namespace

Body::Body(Builder& outer) : outer_(outer) {
  inner_.keep_fp32(outer.keeps_fp32());
  inner_.check_indices(outer.checks_indices());
}

Expr Body::symbol_for(const Expr& outer) {
  if (outer.constant()) return outer;
  for (const auto& [size, symbol] : symbols_) {
    if (size == outer) return symbol;
  }
  return symbols_.emplace_back(outer, inner_.new_symbol(to_string(outer, outer_.symbols()))).second;
}

Value Body::parameter(Value outer, const std::vector<bool>& varying) {
  invariant(&outer.builder() == &outer_, "a body takes a value of another graph");
  Shape shape;
  for (int axis = 0; axis < outer.rank(); ++axis) {
    const bool free = axis < std::ssize(varying) && varying[axis];
    shape.push_back(free ? inner_.new_symbol(format("carried{}", inner_.symbols().size()))
                         : symbol_for(outer.size(axis)));
  }
  arguments_.push_back(outer);
  return {inner_, inner_.input(format("argument{}", arguments_.size()), outer.dtype(), shape)};
}

Expr Body::capture(const Expr& outer) {
  if (outer.constant()) return outer;
  for (const auto& [size, symbol] : symbols_) {
    if (size == outer) return symbol;
  }
  // The size of an axis is never negative, but any other formula may be.
  const auto carried = [&](const Expr& size) { return argument(size_carrier(outer_, {size})).size(1); };
  return outer.is_nonnegative() ? carried(outer) : carried(max(outer, 0)) - carried(max(-outer, 0));
}

Value Body::capture(Value outer) {
  if (const auto found = captured_.find(outer.id()); found != captured_.end()) return {inner_, found->second};
  if (depends_on_inputs(outer)) return argument(outer);
  const Value inner = recompute(outer);
  captured_[outer.id()] = inner.id();
  return inner;
}

Value Body::argument(Value outer) {
  if (!captured_.contains(outer.id())) captured_[outer.id()] = parameter(outer).id();
  return {inner_, captured_[outer.id()]};
}

Value Body::recompute(Value outer) {
  // The nodes' shapes must still fit each other, so their formulas keep their form.
  const auto inner_symbol = [&](const Atom& atom) {
    return std::optional(capture(Expr::symbol(atom.id, atom.bounds)));
  };
  const bool keeps_fp32 = inner_.keeps_fp32();
  std::vector<ir::Id> copies;
  for (ir::Node& node : outer_.extract({outer.id()}).nodes) {
    for (ir::Id& input : node.inputs) input = copies[input];
    for (Expr& size : node.shape) size = size.substitute(inner_symbol);
    for (Expr& size : node.exprs) size = node.op == ir::Op::sizes ? capture(size) : size.substitute(inner_symbol);
    inner_.keep_fp32(node.keep_fp32);
    copies.push_back(inner_.add(std::move(node)));
  }
  inner_.keep_fp32(keeps_fp32);
  Shape shape;
  for (const Expr& size : outer.shape()) shape.push_back(capture(size));
  return {inner_, inner_.reshape(copies.back(), shape)};
}

std::optional<Expr> Body::outside(const Expr& inner) const {
  bool known = true;
  const Expr outer = inner.substitute([&](const Atom& atom) -> std::optional<Expr> {
    for (const auto& [size, symbol] : symbols_) {
      if (symbol.variable()->id == atom.id) return size;
    }
    known = false;
    return 1;
  });
  return known ? std::optional(outer) : std::nullopt;
}

ir::Graph Body::finish(const Values& outputs, const Values& leading, const OptionalValue& turn) {
  const auto position_of = [](Value input) { return input.node().as<ir::attr::Position>().index; };
  Ints order;
  for (const Value input : leading) order.push_back(position_of(input));
  for (std::int64_t position = 0; position < std::ssize(arguments_); ++position) {
    if (std::ranges::count(order, position) == 0) order.push_back(position);
  }
  if (turn) std::ranges::stable_partition(order, [&](std::int64_t position) { return position != position_of(*turn); });
  for (std::size_t i = 0; i < outputs.size(); ++i) inner_.output(format("result{}", i), outputs[i].id());
  ir::Graph graph = std::move(inner_).finish();
  const std::vector<ir::Port> ports = graph.inputs;
  const Values arguments = arguments_;
  for (std::int64_t i = 0; i < std::ssize(order); ++i) {
    graph.inputs[i] = ports[order[i]];
    graph.nodes[graph.inputs[i].id].as<ir::attr::Position>().index = i;
    arguments_[i] = arguments[order[i]];
  }
  if (turn) arguments_.pop_back();
  return graph;
}

Value inlined_parameter(Value x) { return x.sibling(x.builder().copy(x.id())); }

Value inlined_capture(Value x) { return depends_on_inputs(x) ? inlined_parameter(x) : x; }

Value inlined_result(Value x) {
  const KeepFloat32 wide(x.builder());
  return inlined_parameter(x);
}

Values branch(Value condition, const std::function<Values(Body&)>& if_true,
              const std::function<Values(Body&)>& if_false) {
  Builder& outer = condition.builder();
  Body first(outer);
  Body second(outer);
  const Values first_results = if_true(first);
  // Both bodies take every argument of either, in one order.
  for (const Value argument : first.arguments()) second.argument(argument);
  const Values second_results = if_false(second);
  for (std::size_t i = first.arguments().size(); i < second.arguments().size(); ++i)
    first.parameter(second.arguments()[i]);
  if (first_results.size() != second_results.size()) reject("the two branches have different numbers of outputs");

  std::vector<std::vector<std::optional<Expr>>> known;
  for (std::size_t i = 0; i < first_results.size(); ++i) {
    if (first_results[i].rank() != second_results[i].rank()) {
      fail(
          "a result has {} axes in one branch and {} in the other. That is not supported where data decides: use "
          "another file of this model.",
          first_results[i].rank(), second_results[i].rank());
    }
    std::vector<std::optional<Expr>>& sizes = known.emplace_back(outside_sizes(first, first_results[i].shape()));
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      if (sizes[axis] != second.outside(second_results[i].size(axis))) sizes[axis].reset();
    }
  }
  Values results;
  for (const ir::Id id : outer.branch(reshape(condition, {}).id(), ids_of(first.arguments()),
                                      first.finish(first_results), second.finish(second_results))) {
    results.push_back(with_known_sizes({outer, id}, known[results.size()]));
  }
  return results;
}

Step loop(Value proceed, const OptionalValue& limit, const Values& state, const StepBuilder& step) {
  return run_loop(reshape(proceed, {}), limit ? OptionalValue(reshape(*limit, {})) : std::nullopt, state, step);
}

Step repeat(Builder& builder, const Expr& count, const Values& state, const StepBuilder& step) {
  return run_loop(full(builder, DType::boolean, {}, 1), full(builder, DType::i64, {}, count), state, step);
}

}  // namespace isobit::ops
