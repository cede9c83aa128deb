// Reductions, scans and sorting.
#include <cmath>

#include "aten/operators.hpp"
#include "base/text.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::aten {
namespace {

/// No axis stands for all.
Ints axes_of(const Call& c) {
  const Ints axes = c.integers("dim");
  return axes.empty() || c.tensor().rank() == 0 ? ops::axis_range(0, c.tensor().rank()) : axes;
}

Value finish(const Call& c, Value reduced) { return c.flag("keepdim") ? reduced : squeeze(reduced, axes_of(c)); }

Value argument(const Call& c) { return c.converted(0, c.dtype()); }

template <Fn fn>
Value reduce(const Call& c) {
  return finish(c, ops::reduce(fn, argument(c), axes_of(c)));
}

template <Fn fn>
Value quantify(const Call& c) {
  const Value truth = c.converted(0, DType::boolean);
  // Here alone, an empty list stands for no axis.
  if (c.has("dim") && c.integers("dim").empty()) return cast(truth, c.dtype());
  return cast(finish(c, ops::reduce(fn, truth, axes_of(c))), c.dtype());
}

template <Fn fn>
Value position(const Call& c) {
  const Value x = c.tensor();
  if (c.has("dim")) return finish(c, position_of(fn, x, c.integer("dim")));
  return finish(c, reshape(position_of(fn, reshape(x, {-1}), 0), Shape(x.rank(), 1)));
}

template <Fn fn>
Values extreme(const Call& c) {
  return {finish(c, ops::reduce(fn, c.tensor(), axes_of(c))), position<fn>(c)};
}

Values variance_and_mean(const Call& c) {
  const ops::KeepFloat32 inside(c.builder());
  const Value x = widen(c.tensor());
  const Ints axes = axes_of(c);
  Expr count = 1;
  for (const std::int64_t axis : axes) count = count * x.size(axis);
  const Value centre = mean(x, axes);
  const Value freedom = maximum(ops::full(c.builder(), x.dtype(), {}, count) - c.real("correction", 1), 0);
  return {finish(c, cast(sum_of_squares(x - centre, axes) / freedom, c.dtype())), finish(c, cast(centre, c.dtype()))};
}

Value vector_norm(const Call& c) {
  const double order = c.real("ord");
  const Ints axes = axes_of(c);
  return finish(c, rounded_once(argument(c), [&](Value v) {
                  if (order == 0) return sum(cast(!equal(v, 0), v.dtype()), axes);
                  if (std::isinf(order)) return ops::reduce(order > 0 ? Fn::max : Fn::min, abs(v), axes);
                  if (order == 1 || order == 2) return norm(v, axes, static_cast<std::int64_t>(order));
                  return ops::map(Fn::pow, {sum(ops::map(Fn::pow, {abs(v), order}), axes), 1 / order});
                }));
}

Values top_k(const Call& c) {
  c.ignore({"sorted"});
  const ops::TopK best = ops::top_k(c.tensor(), c.size("k"), c.integer("dim"), c.flag("largest"));
  return {best.values, best.indices};
}

Values sort(const Call& c) {
  c.ignore({"stable"});
  const Value order = sort_order(c.tensor(), c.integer("dim"), c.flag("descending"));
  return {take_along(c.tensor(), order, c.integer("dim")), order};
}

template <Value (*function)(Value, std::int64_t)>
Value along_axis(const Call& c) {
  c.ignore({"half_to_float"});
  return function(argument(c), c.integer("dim"));
}

}  // namespace

void add_reductions(OperatorTable& table) {
  table.add("sum sum.dim_IntList", reduce<Fn::add>);
  table.add("prod prod.dim_int", reduce<Fn::mul>);
  table.add("max amax", reduce<Fn::max>);
  table.add("min amin", reduce<Fn::min>);
  table.add("any any.dim any.dims", quantify<Fn::max>);
  table.add("all all.dim all.dims", quantify<Fn::min>);
  table.add("mean mean.dim", [](const Call& c) { return finish(c, mean(argument(c), axes_of(c))); });
  table.add("var.correction var_mean.correction", variance_and_mean);
  table.add("linalg_vector_norm", vector_norm);
  table.add("logsumexp", [](const Call& c) { return finish(c, log_sum_exp(argument(c), axes_of(c))); });
  table.add("argmax", position<Fn::max>);
  table.add("argmin", position<Fn::min>);
  table.add("max.dim", extreme<Fn::max>);
  table.add("min.dim", extreme<Fn::min>);

  table.add("cumsum", [](const Call& c) { return cumulative(Fn::add, argument(c), c.integer("dim")); });
  table.add("cumprod", [](const Call& c) { return cumulative(Fn::mul, argument(c), c.integer("dim")); });
  table.add("topk", top_k);
  table.add("sort sort.stable", sort);
  table.add("softmax.int _softmax", along_axis<ops::softmax>);
  table.add("log_softmax.int _log_softmax", along_axis<ops::log_softmax>);
}

}  // namespace isobit::aten
