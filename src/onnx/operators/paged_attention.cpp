// ONNX Runtime's attention over the tokens of several sequences, whose keys and values lie in pages.
#include <cmath>

#include "onnx/operators.hpp"
#include "ops/attention.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::onnx {
namespace {

enum Input : std::uint8_t { kQuery, kKey, kValue, kKeyCache, kValueCache, kStarts, kPasts, kTable, kCosines, kSines };

/// q, k and v as [tokens, heads, size].
Values operands_of(const Call& c) {
  const std::int64_t heads = ops::positive(c.integer("num_heads"), "num_heads");
  const std::int64_t shared = ops::positive(c.integer("kv_num_heads"), "kv_num_heads");
  const auto apart = [&](Input input, std::int64_t count) {
    c.input(input).expect_rank(2, 2);
    return reshape_axes(c.input(input), 1, 2, {count, -1});
  };
  if (c.has_input(kKey)) return {apart(kQuery, heads), apart(kKey, shared), apart(kValue, shared)};
  return split(apart(kQuery, heads + 2 * shared), 1, {heads, shared, shared});
}

Values paged_attention(const Call& c) {
  c.ignore({"rotary_interleaved"});
  Values parts = operands_of(c);
  const Expr tokens = parts[0].size(0);
  const Value table = cast(c.input(kTable), DType::i32), pasts = maximum(cast(c.input(kPasts), DType::i32), 0);
  // Whatever they hold, each token then belongs to one sequence.
  const Value given = narrow(cast(c.input(kStarts), DType::i64), 0, 1, table.size(0) - 1);
  const Value starts = pad_axis(cumulative(Fn::max, clamp(given, 0, tokens), 0), 0, 1, 0, 0);

  const Value has_begun = less_equal(starts, ops::iota(c.builder(), tokens, 1));
  const Value sequences = squeeze(sum(cast(has_begun, DType::i64), {1}), {1}) - 1;
  const Value positions =
      ops::iota(c.builder(), tokens) - gather(starts, {sequences}) + cast(gather(pasts, {sequences}), DType::i64);
  if (c.flag("do_rotary")) {
    const auto angles = [&](Input input) { return unsqueeze(take(c.input(input), positions, 0), {1}); };
    for (Value& x : std::span(parts).first(2))
      x = rotate_pairs(x, angles(kCosines), angles(kSines), c.flag("rotary_interleaved"));
  }

  const std::int64_t page_size = ops::positive(c.input(kKeyCache).fixed_size(1), "the size of a page");
  const Value pages = gather(table, {sequences, positions / page_size});
  const Values places{select(less(positions, table.size(1) * page_size) & less_equal(0, pages), cast(pages, DType::i64),
                             c.input(kKeyCache).size(0)),
                      positions % page_size};
  const Value keys = scatter(c.input(kKeyCache), places, parts[1]);
  const Value values = scatter(c.input(kValueCache), places, parts[2]);
  const double scale = c.real("scale", 0);
  const ir::attr::Attention attributes{
      .scale = scale != 0 ? scale : 1 / std::sqrt(static_cast<double>(parts[0].fixed_size(2))),
      .cap = c.real("softcap", 0)};
  const ir::Id result = c.builder().paged_attention(
      parts[0].id(), keys.id(), values.id(), table.id(), cast(starts, DType::i32).id(), pasts.id(),
      std::max<std::int64_t>(c.integer("local_window_size", -1), 0), attributes);
  return {reshape_axes(keys.sibling(result), 1, 3, {-1}), keys, values};
}

}  // namespace

void add_paged_attention(OperatorTable& table) {
  table.add("com.microsoft.PagedAttention", paged_attention,
            "Heads of a multiple of 8, up to 256. Name the caches in `state`, or each run copies them.");
}

}  // namespace isobit::onnx
