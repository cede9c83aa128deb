#include "schedule/attention_mask.hpp"

#include <algorithm>
#include <limits>
#include <map>

#include "canonical/attention_mask.hpp"
#include "ir/attention.hpp"
#include "math/element.hpp"
#include "schedule/positions.hpp"
#include "schedule/program_writer.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::kSurveyCell;
using ir::Node;
using ir::Op;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
/// It swallows any score as a lower bias would, and stays finite in the units of tensor cores' scores.
constexpr double kLowestVisibleBias = -0x1p100;
/// With no more keys than this, there is too little to skip.
constexpr std::int64_t kMostKeysUnsurveyed = 128;

Id negated(Builder& b, Id x) { return b.map(Fn::equal, {x, b.scalar(DType::boolean, 0)}); }
Id is_at_most(Builder& b, Id x, double bound) { return b.map(Fn::less_equal, {x, b.scalar(DType::f32, bound)}); }

/// Interval arithmetic on an unrepeated bias: bounds of its values in each cell of queries and keys. A bound is NaN
/// if a value may be.
class CellBounds {
 public:
  struct Interval {
    Id low, high;
  };

  explicit CellBounds(Builder& b) : b_(b) {}

  Interval of(Id id) {
    if (const auto found = known_.find(id); found != known_.end()) return found->second;
    const std::optional<Interval> derived = derive(b_[id]);
    if (derived) return known_[id] = *derived;
    if (const std::optional<Id> table = table_behind(id)) return known_[id] = of_table(id, *table);
    return known_[id] = Interval{measure(id, Fn::min), measure(id, Fn::max)};
  }

 private:
  /// The floats in which a bias looks up each pair of a query and a key, as relative positions do. Measuring such a
  /// bias would take four passes over it, and find nothing to skip.
  [[nodiscard]] std::optional<Id> table_behind(Id id) const {
    if (!is_float(b_.dtype(id)) || !canonical::spans_queries_and_keys(b_[id])) return std::nullopt;
    const Node& node = b_[ir::base_of(b_, id)];
    if (node.op == Op::gather) {
      const Id table = ir::base_of(b_, node.inputs[0]);
      const Expr entry = product(std::span(node.shape).subspan(b_.rank(node.inputs[1])));
      const bool takes_rows_of_a_mask = entry.bounds().high > kMostKeysUnsurveyed;
      return b_[table].op == Op::input || takes_rows_of_a_mask ? std::nullopt : std::optional(table);
    }
    const bool passes = node.op == Op::copy || node.is(Fn::div) || node.is(Fn::add);
    return passes ? table_behind(node.inputs[0]) : std::nullopt;
  }

  Interval of_table(Id id, Id table) {
    Id source = ir::base_of(b_, id);
    if (b_[source].op == Op::copy) source = ir::base_of(b_, b_[source].inputs[0]);
    const bool is_known = b_[source].op == Op::gather && b_[table].op == Op::constant && b_[table].data.elements() > 0;
    const auto bound = [&](Fn extreme) {
      const Id value = is_known ? b_.reduce(extreme, b_.reshape(table, {product(b_.shape(table))}), {0})
                                : b_.scalar(b_.dtype(id), std::numeric_limits<double>::quiet_NaN());
      return b_.reshape(value, Shape(b_.rank(id), 1));
    };
    return {bound(Fn::min), bound(Fn::max)};
  }

  Id measure(Id x, Fn extreme) {
    for (const int from_end : {2, 1}) {
      const int axis = b_.rank(x) - from_end;
      Shape shape = b_.shape(x);
      if (shape[axis] == 1) continue;
      const Expr cells = ceildiv(shape[axis], kSurveyCell);
      Shape after(shape.size(), 0);
      after[axis] = cells * kSurveyCell - shape[axis];
      x = b_.pad(x, Shape(shape.size(), 0), after, b_.constant(identity_of(extreme, b_.dtype(x))));
      shape[axis] = cells;
      Shape split = shape;
      split.insert(split.begin() + axis + 1, kSurveyCell);
      x = b_.reshape(b_.reduce(extreme, b_.reshape(x, split), {axis + 1}), shape);
    }
    return x;
  }

  std::optional<Interval> derive(const Node& node) {
    if (node.op == Op::broadcast) {
      const Shape& source = b_.shape(node.inputs[0]);
      const auto repeats = [&](int axis) { return source[axis] == 1 || source[axis] == node.shape[axis]; };
      if (repeats(node.rank() - 1) && repeats(node.rank() - 2)) return of(node.inputs[0]);
    }
    if (node.op == Op::reshape && b_[node.inputs[0]].op == Op::iota) return of_positions(node);
    // The exact bounds of a mere row or column are cheap, but those of positions need no kernel.
    const bool moves_positions = node.dtype == DType::i64 && (node.is(Fn::add) || node.is(Fn::sub));
    if (node.op == Op::map && (canonical::spans_queries_and_keys(node) || moves_positions)) return of_map(node);
    return std::nullopt;
  }

  std::optional<Interval> of_positions(const Node& node) {
    const Expr& count = b_.shape(node.inputs[0])[0];
    Shape shape = node.shape;
    const auto axis = std::find(shape.end() - 2, shape.end(), count);
    if (axis == shape.end() || count == 1) return std::nullopt;
    *axis = ceildiv(count, kSurveyCell);
    const Id first = b_.map(Fn::mul, {b_.reshape(b_.iota(*axis), shape), b_.integer(DType::i64, kSurveyCell)});
    return Interval{first, b_.map(Fn::add, {first, b_.integer(DType::i64, kSurveyCell - 1)})};
  }

  /// Narrow integers wrap, and a cast to bool is a test.
  [[nodiscard]] bool keeps_order(const Node& node) const {
    const DType from = b_.dtype(node.inputs[0]);
    return is_float(node.dtype) || (node.dtype == DType::i64 && !is_float(from) && from != DType::u64);
  }

  std::optional<Interval> of_map(const Node& node) {
    const auto operand = [&](int position) { return of(node.inputs[position]); };
    const auto apply = [&](std::vector<Id> operands) { return b_.map(node.fn, std::move(operands), node.dtype); };
    const bool is_logic = node.dtype == DType::boolean && (node.fn == Fn::bit_and || node.fn == Fn::bit_or);
    if (is_logic || node.fn == Fn::min || node.fn == Fn::max || (node.fn == Fn::add && keeps_order(node))) {
      const Interval x = operand(0);
      const Interval y = operand(1);
      return Interval{apply({x.low, y.low}), apply({x.high, y.high})};
    }
    if (node.fn == Fn::select) {
      const Interval condition = operand(0);
      const Interval x = operand(1);
      const Interval y = operand(2);
      const auto bound = [&](Fn extreme, Id first, Id second) {
        return apply({condition.low, first, apply({condition.high, b_.map(extreme, {first, second}), second})});
      };
      return Interval{bound(Fn::min, x.low, y.low), bound(Fn::max, x.high, y.high)};
    }
    if (node.fn == Fn::less || node.fn == Fn::less_equal || node.fn == Fn::equal) {
      const Interval x = operand(0);
      return of_comparison(node.fn, x, operand(1));
    }
    if (!keeps_order(node)) return std::nullopt;
    if (node.fn == Fn::cast) return Interval{apply({operand(0).low}), apply({operand(0).high})};
    if (node.fn == Fn::neg) return Interval{apply({operand(0).high}), apply({operand(0).low})};
    if (node.fn == Fn::sub) {
      const Interval x = operand(0);
      const Interval y = operand(1);
      return Interval{apply({x.low, y.high}), apply({x.high, y.low})};
    }
    if (node.fn == Fn::abs) {
      const Interval x = operand(0);
      const Id nearest = b_.map(Fn::max, {x.low, b_.map(Fn::neg, {x.high})});
      return Interval{b_.map(Fn::max, {nearest, b_.scalar(b_.dtype(nearest), 0)}, node.dtype),
                      b_.map(Fn::max, {x.high, b_.map(Fn::neg, {x.low})}, node.dtype)};
    }
    if (node.fn != Fn::mul || !is_float(node.dtype)) return std::nullopt;
    const Interval x = operand(0);
    const Interval y = operand(1);
    const auto corners = [&](Fn extreme) {
      const Id of_low = b_.map(extreme, {apply({x.low, y.low}), apply({x.low, y.high})});
      return b_.map(extreme, {of_low, b_.map(extreme, {apply({x.high, y.low}), apply({x.high, y.high})})});
    };
    return Interval{corners(Fn::min), corners(Fn::max)};
  }

  /// Each bound is written so that a NaN leaves the answer open.
  Interval of_comparison(Fn fn, Interval x, Interval y) {
    if (fn == Fn::equal) {
      const Interval up = of_comparison(Fn::less_equal, x, y);
      const Interval down = of_comparison(Fn::less_equal, y, x);
      return {b_.map(Fn::bit_and, {up.low, down.low}), b_.map(Fn::bit_and, {up.high, down.high})};
    }
    const Id always = b_.map(fn, {x.high, y.low});
    return {always, negated(b_, b_.map(fn == Fn::less ? Fn::less_equal : Fn::less, {y.high, x.low}))};
  }

  Builder& b_;
  std::map<Id, Interval> known_;
};

Id survey_of(Builder& b, Id bias) {
  const auto [low, high] = CellBounds(b).of(bias);
  const auto is_zero = [&](Id x) { return b.map(Fn::equal, {x, b.scalar(DType::f32, 0)}); };
  const auto flags = [&](unsigned value) { return b.integer(DType::u8, value); };
  const Id is_plain = b.map(Fn::bit_and, {is_zero(low), is_zero(high)});
  const Id shown = b.map(Fn::select, {is_plain, flags(ir::kSomeVisible), flags(ir::kSomeVisible | ir::kSomeBiased)});
  return b.copy(b.map(Fn::select, {is_at_most(b, high, kMinusInfinity), flags(ir::kSomeBiased), shown}));
}

/// A float32 constant in float16, if that changes no value. Most masks allow it.
Id narrowed(Builder& b, Id x) {
  Id base = ir::base_of(b, x);
  if (b[base].op == Op::copy) base = ir::base_of(b, b[base].inputs[0]);
  if (b[base].op != Op::constant || b.dtype(x) != DType::f32) return x;
  const std::span values(b[base].data.as<float>(), b[base].data.elements());
  if (!std::ranges::all_of(values, [](float value) { return math::F16::from(value) == value; })) return x;
  return ir::replay_views(b, x, ir::base_of(b, x), b.cast(ir::base_of(b, x), DType::f16));
}

/// Whether every query certainly sees the first key or its own, as under a causal mask or a window.
bool shows_each_query_a_key(const Builder& b, Id masked) {
  const Shape& shape = b.shape(masked);
  const Index index = index_variables(shape);
  const Expr& query = index[index.size() - 2];
  const Expr earlier = shape.back() - shape[shape.size() - 2];
  const auto shows = [&](const Expr& key) {
    Index place = index;
    place.back() = key;
    return formula_at(b, masked, place) == Expr(0);
  };
  return shows(0) || (earlier.is_nonnegative() && shows(query + earlier));
}

/// A bias where it masks, and where it does not.
struct Cases {
  Id masked, fill, shown;
};

/// If a bias chooses between one masking value and others that never mask. Each score then costs only that choice.
std::optional<Cases> cases_of_choice(Builder& b, Id bias) {
  const Node node = b[bias];
  for (int side = 1; node.is(Fn::select) && side <= 2; ++side) {
    const Id fill = node.inputs[side], shown = node.inputs[3 - side], condition = node.inputs[0];
    const double value = ir::uniform_value(b, fill).value_or(0);
    const canonical::Masking other = canonical::masking_of(b, shown);
    if (b.dtype(fill) != node.dtype || b.dtype(shown) != node.dtype || b.dtype(condition) != DType::boolean) continue;
    if (value <= canonical::masking_bias(node.dtype) && !other.finite && !other.infinite)
      return Cases{side == 1 ? condition : negated(b, condition), b.scalar(DType::f32, value), shown};
  }
  return std::nullopt;
}

/// In a row that has no visible key, the finite biases count as they are.
Id hiding_bias(Builder& b, const Cases& cases, bool may_be_empty) {
  Id hidden = b.scalar(DType::f32, kMinusInfinity);
  if (may_be_empty) {
    const Id is_empty = b.copy(b.reduce(Fn::min, cases.masked, {b.rank(cases.masked) - 1}));
    hidden = b.map(Fn::select, {is_empty, cases.fill, hidden}, DType::f32);
  }
  return b.map(Fn::select, {cases.masked, hidden, cases.shown}, DType::f32);
}

Id raised(Builder& b, Id bias) {
  const Id least = b.map(Fn::max, {bias, b.scalar(DType::f32, kLowestVisibleBias)});
  return b.map(Fn::select, {is_at_most(b, bias, kMinusInfinity), b.scalar(DType::f32, kMinusInfinity), least});
}

}  // namespace

AttentionMask plan_mask(Builder& b, const Node& attention, std::span<const Id> terms) {
  const ir::AttentionOrder& order = attention.as<ir::attr::Attention>().order;
  const bool on_tensor_cores = order.summation == ir::Summation::tensor_core;
  std::optional<Id> sum;
  std::optional<Id> masked;
  canonical::Masking masking;
  for (const Id term : terms) {
    const canonical::Masking own = order.hides_masked_keys ? canonical::masking_of(b, term) : canonical::Masking{};
    masking = {masking.infinite || own.infinite, masking.finite || own.finite};
    const Id stored = on_tensor_cores ? narrowed(b, term) : term;
    sum = sum ? b.map(Fn::add, {*sum, stored}, DType::f32) : stored;
    if (!own.infinite && !own.finite) continue;
    const Id masks = is_at_most(b, stored, canonical::masking_bias(b.dtype(term)));
    masked = masked ? b.map(Fn::bit_or, {*masked, masks}) : masks;
  }
  AttentionMask mask{.bias = sum.value_or(-1), .hides = masked.has_value()};
  const bool is_sum = terms.size() > 1, is_rewritten = masked && (masking.finite || is_sum);
  Cases cases{masked.value_or(-1), mask.bias, mask.bias};
  if (is_rewritten && !is_sum) cases = cases_of_choice(b, mask.bias).value_or(cases);
  const bool may_be_empty = masking.finite && !shows_each_query_a_key(b, cases.masked);
  if (is_rewritten) mask.bias = hiding_bias(b, cases, may_be_empty);
  if (mask.hides && b.shape(attention.inputs[1])[attention.rank() - 2].bounds().high > kMostKeysUnsurveyed)
    mask.survey = survey_of(b, mask.bias);
  if (masking.finite && on_tensor_cores && (may_be_empty || is_sum)) {
    cases = {cases.masked, raised(b, cases.fill), is_sum ? raised(b, cases.shown) : cases.shown};
    mask.bias = hiding_bias(b, cases, may_be_empty);
  }
  if (b[mask.bias].op == Op::map && !canonical::spans_queries_and_keys(b[mask.bias])) mask.bias = b.copy(mask.bias);
  return mask;
}

}  // namespace isobit::schedule
