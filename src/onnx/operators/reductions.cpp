#include "base/errors.hpp"
#include "onnx/axes.hpp"
#include "onnx/operators.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

template <Fn Function>
Value combined(Value x, const Ints& axes) {
  return reduce(Function, x, axes);
}

template <std::int64_t Order>
Value norm(Value x, const Ints& axes) {
  return ops::norm(x, axes, Order);
}

template <Value (*Formula)(Value, const Ints&)>
Value reduction(const Call& c) {
  const auto over = [&](Value x, Ints axes) {
    if (!c.flag("noop_with_empty_axes") && axes.empty()) axes = ops::axis_range(0, x.rank());
    const Value result = Formula(x, axes);
    return c.flag("keepdims", true) ? result : squeeze(result, axes);
  };
  if (c.has("axes") || !c.has_input(1)) return over(c.input(), c.integers("axes"));
  return along_given_axes(c, 1, c.input().rank(), over);
}

template <Fn Function>
Value position(const Call& c) {
  const std::int64_t axis = c.integer("axis", 0);
  const Value result = position_of(Function, c.input(), axis, c.flag("select_last_index"));
  return c.flag("keepdims", true) ? result : squeeze(result, {axis});
}

template <Fn Function>
Value cumulative(const Call& c) {
  return along_given_axes(c, 1, c.input().rank(), [&](Value x, const Ints& axes) {
    if (axes.size() != 1) reject("there must be one axis, and there are {}", axes.size());
    return ops::cumulative(Function, x, axes[0], c.flag("exclusive"), c.flag("reverse"));
  });
}

/// Before opset 13, these operators work on all axes from `axis` on.
template <Value (*Formula)(Value, std::int64_t)>
Value along_axis(const Call& c) {
  const Value x = c.input();
  if (c.opset() >= 13) return Formula(x, c.integer("axis", -1));
  return reshape(Formula(reshape_axes(x, x.axis(c.integer("axis", 1)), x.rank(), {-1}), -1), x.shape());
}

Values top_k(const Call& c) {
  c.ignore({"sorted"});
  const ops::TopK top =
      ops::top_k(c.input(), c.has("k") ? c.integer("k") : c.size(1), c.integer("axis", -1), c.flag("largest", true));
  return {top.values, top.indices};
}

Value loss(const Call& c, Value log_probabilities) {
  using enum ops::LossReduction;
  return likelihood_loss(log_probabilities, c.input(1), c.optional_input(2),
                         c.has("ignore_index") ? std::optional(c.integer("ignore_index")) : std::nullopt,
                         c.choice<ops::LossReduction>("reduction", {{"mean", mean}, {"sum", sum}, {"none", none}}));
}

Values cross_entropy(const Call& c) {
  const ops::KeepFloat32 inside(c.builder());
  const Value log_probabilities = log_softmax(widen(c.input()), 1);
  return {cast(loss(c, log_probabilities), c.input().dtype()), cast(log_probabilities, c.input().dtype())};
}

}  // namespace

void add_reductions(OperatorTable& table) {
  table.add("ArgMax", position<Fn::max>);
  table.add("ArgMin", position<Fn::min>);
  table.add("CumProd", cumulative<Fn::mul>);
  table.add("CumSum", cumulative<Fn::add>);
  table.add("Hardmax", along_axis<ops::hardmax>);
  table.add("LogCumSumExp", [](const Call& c) { return cumulative_log_sum_exp(c.input(), c.integer("axis", 0)); });
  table.add("LogSoftmax", along_axis<ops::log_softmax>);
  table.add("NegativeLogLikelihoodLoss", [](const Call& c) { return loss(c, c.input()); });
  table.add("ReduceL1", reduction<norm<1>>);
  table.add("ReduceL2", reduction<norm<2>>);
  table.add("ReduceLogSum", reduction<ops::log_sum>);
  table.add("ReduceLogSumExp", reduction<ops::log_sum_exp>);
  table.add("ReduceMax", reduction<combined<Fn::max>>);
  table.add("ReduceMean", reduction<ops::mean>);
  table.add("ReduceMin", reduction<combined<Fn::min>>);
  table.add("ReduceProd", reduction<combined<Fn::mul>>);
  table.add("ReduceSum", reduction<ops::sum>);
  table.add("ReduceSumSquare", reduction<ops::sum_of_squares>);
  table.add("Softmax", along_axis<ops::softmax>);
  table.add("SoftmaxCrossEntropyLoss", cross_entropy);
  table.add("TopK", top_k, "Always sorted.");
}

}  // namespace isobit::onnx
