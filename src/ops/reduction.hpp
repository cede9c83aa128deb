// Operators that combine or order elements along axes. The reduced axes stay, with a size of 1.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// `fn` is add, mul, min or max.
Value reduce(Fn fn, Value x, Ints axes, std::optional<DType> dtype = std::nullopt);
Value sum(Value x, const Ints& axes);
Value mean(Value x, const Ints& axes);
Value sum_of_squares(Value x, const Ints& axes);
/// The p-th root of the sum of |x|^p.
Value norm(Value x, const Ints& axes, std::int64_t p);
Value log_sum(Value x, const Ints& axes);
Value log_sum_exp(Value x, const Ints& axes);
/// log(x). Where x is the denominator of a softmax that a model spells out, it is as accurate as log_softmax.
Value logarithm(Value x);

/// The position of the first or last minimum or maximum, as `fn` says. A NaN wins over every number.
Value position_of(Fn fn, Value x, std::int64_t axis, bool last = false);

/// The running sum or product. With `exclusive`, each element is left out of its own result.
Value cumulative(Fn fn, Value x, std::int64_t axis, bool exclusive = false, bool reverse = false);

/// The running log_sum_exp.
Value cumulative_log_sum_exp(Value x, std::int64_t axis);

/// The positions that sort an axis, as Builder::sort defines them.
Value sort_order(Value x, std::int64_t axis, bool descending);

struct TopK {
  Value values, indices;
};
/// Sorted, with the earlier of equal elements first.
TopK top_k(Value x, const Expr& k, std::int64_t axis, bool largest);

Value softmax(Value x, std::int64_t axis);
Value log_softmax(Value x, std::int64_t axis);
/// 1 at the first maximum, and 0 elsewhere.
Value hardmax(Value x, std::int64_t axis);

enum class LossReduction : std::uint8_t { none, sum, mean };
/// The negative log-likelihood of target[n, …] under log_probabilities[n, classes, …], with a weight per class.
Value likelihood_loss(Value log_probabilities, Value target, const OptionalValue& weights,
                      std::optional<std::int64_t> ignored_target, LossReduction reduction);

}  // namespace isobit::ops
