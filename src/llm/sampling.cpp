#include "llm/sampling.hpp"

#include <limits>

#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/random.hpp"
#include "ops/reduction.hpp"

namespace isobit::llm {
namespace {

using ops::Fn;
using ops::Value;

/// A GPU reduces such pieces of a row side by side. They are whole subtrees of a sum, so they change no bit.
constexpr std::int64_t kPiece = 1024;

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

Value in_pieces(Value x) { return reshape_axes(x, 1, 2, {floordiv(x.size(1), kPiece), kPiece}); }

/// The least of the `places` at which `x` has its maximum along `axis`, which is `largest`.
Value first_place(Value x, Value largest, Value places, std::int64_t axis) {
  return reduce(Fn::min, select(equal(x, largest), places, std::numeric_limits<std::int32_t>::max()), {axis});
}

}  // namespace

/// The order of the statements is that of the kernels: neighbouring reductions of one shape share theirs.
Choice choose_tokens(Value logits, const Sampling& sampling) {
  const ops::KeepFloat32 inside(logits.builder());
  const Expr padding = ceildiv(logits.size(1), kPiece) * kPiece - logits.size(1);
  const Value wide = cast(pad_axis(logits, 1, 0, padding, -ops::kInfinity), DType::f32), pieces = in_pieces(wide);
  const Value largest = reduce(Fn::max, reduce(Fn::max, pieces, {2}), {1});
  const Value thresholds = thresholds_of(logits, sampling), temperatures = column(sampling.temperatures);
  const Value noise = gumbel_noise(sampling, wide.shape()), shifted = wide - squeeze(largest, {2});
  const Value noisy = select(less(wide, thresholds), -ops::kInfinity, shifted / temperatures + noise);
  const Value merits = select(less(0, temperatures), noisy, shifted);
  const Value ranked = in_pieces(select(ops::map(Fn::is_nan, {merits}), ops::kInfinity, merits));

  const Value piece_best = reduce(Fn::max, ranked, {2});
  const Value piece_places = first_place(ranked, piece_best, cast(positions(ranked, 2), DType::i32), 2);
  const Value piece_sums = sum(exp(pieces - largest), {2});
  const Value total = sum(piece_sums, {1});
  const Value places = piece_places + cast(positions(piece_places, 1) * kPiece, DType::i32);
  const Value best = cast(first_place(piece_best, reduce(Fn::max, piece_best, {1}), places, 1), DType::i64);
  const Value tokens = select(less(column(sampling.given), 0), squeeze(best, {2}), column(sampling.given));
  const Value logprobs = (widen(take_along(logits, tokens, 1)) - squeeze(largest, {2})) - log(squeeze(total, {2}));
  return {squeeze(tokens, {1}), squeeze(logprobs, {1})};
}

}  // namespace isobit::llm
