#include "ops/control.hpp"

#include <algorithm>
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
      fail("a loop changes a value from {} to {} axes. Export the model so that the rank stays fixed.",
           before[i].rank(), after[i].rank());
    }
    for (int axis = 0; axis < before[i].rank(); ++axis) {
      if (varying[i][axis] || before[i].size(axis) == after[i].size(axis)) continue;
      varying[i][axis] = found = true;
    }
  }
  return found;
}

/// How often a loop runs, if nothing but its limit can stop it.
std::optional<Expr> trip_count(Value proceed, const OptionalValue& again, const OptionalValue& limit) {
  if (!limit || known_integers(proceed) != Shape{1} || (again && known_integers(*again) != Shape{1}))
    return std::nullopt;
  const std::optional<Shape> known = known_integers(*limit);
  return known ? std::optional(max(known->front(), 0)) : std::nullopt;
}

/// A pile is flat, so slices of different shapes would be cut at the wrong places whenever their total happens to fit.
/// `carrier` holds the number of earlier slices and the shape of the last.
void require_one_shape(const Body& body, Value slice, Value carrier) {
  const Expr is_later = is_positive(carrier.size(1));
  for (int axis = 0; axis < slice.rank(); ++axis) {
    if (body.outside(slice.size(axis))) continue;
    slice.builder().require_equal(is_later * slice.size(axis), is_later * carrier.size(2 + axis),
                                  "the tensors that a loop collects differ in shape, which is not supported: pad them, "
                                  "or join them with Concat in a carried tensor");
  }
}

Step run_loop(Value proceed, const OptionalValue& limit, const Values& state, const StepBuilder& step) {
  Builder& outer = proceed.builder();
  const Value zero = full(outer, DType::i64, {}, 0);
  std::vector<std::vector<bool>> varying;
  for (const Value value : state) varying.emplace_back(value.rank());
  while (true) {
    Body body(outer);
    Builder& inner = body.builder();
    Values carried{body.parameter(limit ? proceed & less(zero, *limit) : proceed), body.parameter(zero)};
    for (std::size_t i = 0; i < state.size(); ++i) carried.push_back(body.parameter(state[i], varying[i]));
    const Value iteration = carried[1];
    const Values before(carried.begin() + 2, carried.end());
    const Step made = step(body, iteration, before);
    if (find_varying(before, made.state, varying)) continue;

    Value again = made.proceed ? reshape(*made.proceed, {}) : full(inner, DType::boolean, {}, 1);
    if (limit) again = again & less(iteration + 1, body.capture(*limit));
    Values next{again, iteration + 1};
    next.insert(next.end(), made.state.begin(), made.state.end());
    // Slices pile up in a vector, as their shape may be known only inside. An empty tensor brings out the shape.
    for (const Value slice : made.slices) {
      Shape initial{0};
      for (const Expr& size : slice.shape()) initial.push_back(body.outside(size).value_or(0));
      std::vector<bool> free(initial.size() + 1, true);
      free[0] = false;
      const Value pile = body.parameter(full(outer, slice.dtype(), {0}, 0), {true});
      const Value shape = body.parameter(size_carrier(outer, initial), free);
      require_one_shape(body, slice, shape);
      carried.insert(carried.end(), {pile, shape});
      next.push_back(pile.sibling(inner.concat({pile.id(), reshape(slice, {-1}).id()}, 0)));
      next.push_back(size_carrier(inner, joined({shape.size(1) + 1}, slice.shape())));
    }

    std::vector<std::vector<std::optional<Expr>>> known;
    for (const Value value : before) known.push_back(outside_sizes(body, value.shape()));
    for (const Value slice : made.slices) {
      known.push_back(outside_sizes(body, slice.shape()));
      known.back().insert(known.back().begin(), trip_count(proceed, made.proceed, limit));
    }
    ir::Graph graph = body.finish(next, carried);
    const std::vector<ir::Id> results = outer.loop(ids_of(body.arguments()), std::move(graph));
    Step result;
    for (std::size_t i = 0; i < state.size(); ++i)
      result.state.push_back(with_known_sizes({outer, results[2 + i]}, known[i]));
    for (std::size_t i = 0; i < known.size() - state.size(); ++i) {
      const std::size_t pile = 2 + state.size() + 2 * i;
      const Value shape(outer, results[pile + 1]);
      result.slices.push_back(
          with_known_sizes(reshape({outer, results[pile]}, shape.sizes(1, shape.rank())), known[state.size() + i]));
    }
    return result;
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

ir::Graph Body::finish(const Values& outputs, const Values& leading) {
  Ints order;
  for (const Value input : leading) order.push_back(input.node().as<ir::attr::Position>().index);
  for (std::int64_t position = 0; position < std::ssize(arguments_); ++position) {
    if (std::ranges::count(order, position) == 0) order.push_back(position);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) inner_.output(format("result{}", i), outputs[i].id());
  ir::Graph graph = std::move(inner_).finish();
  const std::vector<ir::Port> ports = graph.inputs;
  const Values arguments = arguments_;
  for (std::int64_t i = 0; i < std::ssize(order); ++i) {
    graph.inputs[i] = ports[order[i]];
    graph.nodes[graph.inputs[i].id].as<ir::attr::Position>().index = i;
    arguments_[i] = arguments[order[i]];
  }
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
          "a result has {} axes in one branch and {} in the other. Export the model with fixed sizes where the "
          "condition tests them.",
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
