#include "ops/linear.hpp"

#include <cmath>

#include "ops/control.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

bool is_whole(double factor) { return factor == std::trunc(factor) && std::fabs(factor) < kLargestSize; }

Value scaled(Value x, double factor) {
  if (factor == 1) return x;
  if (is_float(x.dtype())) return map(Fn::mul, {x, full(x.builder(), compute_type(x.dtype()), {}, factor)});
  return x * static_cast<std::int64_t>(factor);
}

}  // namespace

Value matmul(Value a, Value b) {
  a.expect_rank(1);
  b.expect_rank(1);
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, {1})), {-1});
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, {0}), b), {-2});
  if (compute_type(a.dtype()) == DType::f32) return a.sibling(a.builder().matmul(a.id(), b.id()));
  a.builder().require_equal(a.size(-1), b.size(-2), "the summed sizes of a matrix product differ");
  return squeeze(sum(unsqueeze(a, {-2}) * unsqueeze(transpose(b), {-3}), {-1}), {-1});
}

Value gemm(Value a, Value b, const OptionalValue& c, double alpha, double beta) {
  const bool adds = c && beta != 0;
  // Integers are truncated once, after their fractions have been added.
  const bool fractional = !is_float(a.dtype()) && !(is_whole(alpha) && (!adds || is_whole(beta)));
  const auto term = [&](Value x, double factor) { return scaled(fractional ? cast(x, DType::f64) : x, factor); };
  const Value product = term(matmul(a, b), alpha);
  if (!adds) return cast(product, a.dtype());
  const Value addend = broadcast(term(*c, beta), product.shape());
  return fractional ? cast(product + addend, a.dtype()) : map(Fn::add, {product, addend}, a.dtype());
}

Value grouped_matmul(Value x, Value weights, Value groups, const OptionalValue& bias) {
  x.expect_rank(2, 2);
  weights.expect_rank(3, 3);
  groups.expect_rank(2, 2);
  // Every row meets every group: that is more arithmetic than needed, but gathers no matrix per row.
  Value all = matmul(x, weights);
  if (bias) all = all + unsqueeze(*bias, {1});
  return gather(all, {groups, positions(groups, 0)});
}

Value determinant(Value x) {
  x.expect_rank(2);
  x.builder().require_equal(x.size(-1), x.size(-2), "a determinant needs square matrices");
  return rounded_once(x, [](Value matrices) {
    const Shape batch = matrices.sizes(0, matrices.rank() - 2);
    const auto eliminate = [](Body&, Value column, const Values& state) {
      const Value m = state[0];
      const Value row = positions(m, -2);
      const auto column_of = [&](Value rows) { return unsqueeze(take(rows, column, -1), {-1}); };
      const Value best = position_of(Fn::max, select(less(row, column), -1, abs(column_of(m))), -2);
      const Value swapped = take_along(
          m, broadcast(select(equal(row, column), best, select(equal(row, best), column, row)), m.shape()), -2);
      const Value pivot_row = unsqueeze(take(swapped, column, -2), {-2});
      const Value pivot = column_of(pivot_row);
      const Value factor = select(less(column, row) & !equal(pivot, 0), column_of(swapped) / pivot, 0);
      return Step{.state = {swapped - factor * pivot_row, state[1] * select(equal(best, column), pivot, -pivot)}};
    };
    const Value ones = full(matrices.builder(), matrices.dtype(), joined(batch, {1, 1}), 1);
    return reshape(repeat(matrices.builder(), matrices.size(-1), {matrices, ones}, eliminate).state[1], batch);
  });
}

}  // namespace isobit::ops
