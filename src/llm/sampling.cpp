#include "llm/sampling.hpp"

#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/random.hpp"
#include "ops/reduction.hpp"

namespace isobit::llm {
namespace {

using ops::Fn;
using ops::Value;

Value column(Value vector) { return with_trailing_axes(vector, 1); }

/// The least logit that each row keeps. Only the filtered rows are sorted, so the others do not pay for it.
Value thresholds_of(Value logits, const Sampling& sampling) {
  const Value rows = gather(logits, {sampling.filtered});
  const Value sorted = widen(take_along(rows, sort_order(rows, 1, true), 1));
  const Value temperatures = column(gather(sampling.temperatures, {sampling.filtered}));
  const Value is_among_k = less(positions(sorted, 1), column(sampling.top_k));
  const Value weights = select(is_among_k, exp((sorted - narrow(sorted, 1, 0, 1)) / temperatures), 0);
  const Value totals = cumulative(Fn::add, weights, 1);
  const Value wanted = column(sampling.top_p) * narrow(totals, 1, totals.size(1) - 1, 1);
  const Value is_needed = less(pad_axis(totals, 1, 1, -1, -1), wanted) | equal(column(sampling.top_p), 1);
  const Value least = reduce(Fn::min, select(is_among_k & is_needed, sorted, ops::kInfinity), {1});
  return gather(pad_axis(least, 0, 0, 1, -ops::kInfinity), {sampling.filters});
}

/// The largest values decide, and they come from the smallest uniform numbers, which a float resolves finely.
Value gumbel_noise(const Sampling& sampling, const Shape& shape) {
  const Value uniform = ops::uniform({sampling.seeds, cast(sampling.positions, DType::u64)}, shape, DType::f64);
  return -log(-ops::map(Fn::log1p, {-clamp(cast(uniform, DType::f32), 0x1p-54, 1 - 0x1p-24)}));
}

}  // namespace

Choice choose_tokens(Value logits, const Sampling& sampling) {
  const ops::KeepFloat32 inside(logits.builder());
  const Value wide = cast(logits, DType::f32), largest = reduce(Fn::max, wide, {1});
  const Value shifted = wide - largest, temperatures = column(sampling.temperatures);
  const Value noisy = select(less(wide, thresholds_of(logits, sampling)), -ops::kInfinity,
                             shifted / temperatures + gumbel_noise(sampling, wide.shape()));
  const Value best = position_of(Fn::max, select(less(0, temperatures), noisy, shifted), 1);
  const Value tokens = select(less(column(sampling.given), 0), best, column(sampling.given));
  const Value logprobs = (widen(take_along(logits, tokens, 1)) - largest) - log(sum(exp(shifted), {1}));
  return {squeeze(tokens, {1}), squeeze(logprobs, {1})};
}

}  // namespace isobit::llm
