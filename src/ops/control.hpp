// Branches and loops whose bodies use the values around them.
#pragma once

#include <functional>
#include <map>
#include <utility>

#include "ops/value.hpp"

namespace isobit::ops {

/// A closed graph under construction, and the arguments that the graph around it must pass.
class Body {
 public:
  explicit Body(Builder& outer);
  Body(const Body&) = delete;
  Body& operator=(const Body&) = delete;
  ~Body() = default;

  [[nodiscard]] Builder& builder() { return inner_; }

  /// A tensor or a size of the outer graph, as the body sees it. What follows from constants and sizes alone is
  /// computed again inside, so that it stays known for what it is.
  Value capture(Value outer);
  Expr capture(const Expr& outer);
  /// The outer size that a size of the body equals, if there is one.
  [[nodiscard]] std::optional<Expr> outside(const Expr& inner) const;

  /// A new input that gets `outer`, or starts as it in a loop. The marked axes may have any size.
  Value parameter(Value outer, const std::vector<bool>& varying = {});
  /// The one input that gets `outer`.
  Value argument(Value outer);
  /// What the inputs get, in their order.
  [[nodiscard]] const Values& arguments() const { return arguments_; }
  /// The graph with these outputs. The inputs in `leading` move to the front, in `arguments` too. The input `turn`
  /// moves to the end, and loses its argument.
  ir::Graph finish(const Values& outputs, const Values& leading = {}, const OptionalValue& turn = {});

 private:
  Expr symbol_for(const Expr& outer);
  Value recompute(Value outer);

  Builder& outer_;
  Builder inner_;
  Values arguments_;
  std::map<ir::Id, ir::Id> captured_;
  std::vector<std::pair<Expr, Expr>> symbols_;  // outer size, inner symbol
};

/// A body whose condition or count is known may be built in the graph around it. Patterns and precision must still stop
/// at its edges, or bits would depend on what is known, so these mark them with copies. Canonicalisation removes those.
Value inlined_parameter(Value x);
Value inlined_capture(Value x);
Value inlined_result(Value x);

/// The results of one of two bodies, which agree in type and rank.
Values branch(Value condition, const std::function<Values(Body&)>& if_true,
              const std::function<Values(Body&)>& if_false);

struct Step {
  Values state{};
  /// From a body, one slice each. From a loop, all slices, stacked along a new first axis.
  Values slices{};
  /// From a body: whether the loop may go on.
  OptionalValue proceed{};
};

/// Builds one iteration from its int64 number and the state. It is called again if the state changes its shape.
using StepBuilder = std::function<Step(Body&, Value iteration, const Values& state)>;

/// Runs at most `limit` iterations, if given, and none unless the bool `proceed` holds.
Step loop(Value proceed, const OptionalValue& limit, const Values& state, const StepBuilder& step);
/// Runs exactly `count` iterations. Unless they change sizes or find some, the host waits for none of them.
Step repeat(Builder& builder, const Expr& count, const Values& state, const StepBuilder& step);

}  // namespace isobit::ops
