// softmax(scale * q kᵀ + bias) v, with the casts, views, masks and NaN guard that exporters put in between.
#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "canonical/attention_mask.hpp"
#include "canonical/match.hpp"
#include "ir/attention.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

constexpr int kLongestChain = 10;
/// A selection of -1e9, as any type rounds it, swallows a score as one of the lowest float does.
constexpr double kHighestFill = -9e8;
/// Of one that follows a bias. What masked before it still does afterwards.
constexpr double kLeastLateFactor = 0x1p-7;

/// Whether two formulas are equal wherever they were tried. Exporters reach one size by several routes, such as a
/// reshape to -1, and not every such pair can be proved equal.
bool seem_equal(const Builder& b, const Expr& left, const Expr& right) {
  if (left == right) return true;
  const auto agree_at = [&](std::uint64_t seed) {
    const auto value_of = [&](const Atom& symbol) -> std::optional<Expr> {
      return std::clamp<std::int64_t>(2 + static_cast<std::int64_t>(mix(seed, symbol.id) % 97), symbol.bounds.low,
                                      symbol.bounds.high);
    };
    return left.substitute(value_of) == right.substitute(value_of);
  };
  const auto is_required = [&](const Expr& difference) {
    return std::ranges::count(b.requirements(), difference, &ir::Requirement::nonnegative) != 0;
  };
  return (agree_at(1) && agree_at(2) && agree_at(3)) || (is_required(left - right) && is_required(right - left));
}

/// Whether a node only changes the float type, regroups the rows, or repeats. A broadcast may stand anywhere, just
/// because two open sizes have different names.
bool is_transparent(const Builder& b, const Node& node) {
  if (node.is(Fn::cast)) return compute_type(b.dtype(node.inputs[0])) == DType::f32;
  if (node.op == Op::broadcast) return true;
  return node.op == Op::reshape && node.rank() >= 2 && b.rank(node.inputs[0]) >= 2 &&
         seem_equal(b, node.shape.back(), b.shape(node.inputs[0]).back());
}

/// A node between the two products.
struct Step {
  Id id;
  /// The position of the scores among its operands.
  int position = 0;
  /// Of a selection or a floor.
  double fill = 0;
  /// Of a factor after a bias, and otherwise 0.
  double factor = 0;
};

/// The way from the second product back to the first, as far as it has been matched.
struct Path {
  Id at;
  /// Of the scale, first applied first.
  std::vector<Factor> factors{};
  double cap = 0;
  bool has_bias = false;
  /// Whether a selection's fill is above what masks as a bias.
  bool has_mild_fill = false;
  /// The highest that a selection may have.
  double highest_fill = kHighestFill;
  /// Views, sums, selections, floors and the factors after them, last applied first.
  std::vector<Step> steps{};

  void skip_transparent(const Builder& b) {
    for (; is_transparent(b, b[at]); at = b[at].inputs[0]) {
      if (ir::is_view(b[at].op)) steps.push_back({at});
    }
  }
};

/// Follows `path` from the softmax's operand to the first product.
std::optional<Path> match_scores(const Builder& b, Factors& factors, Path path, int depth) {
  path.skip_transparent(b);
  const Id id = path.at;
  const Node& node = b[id];
  if (node.op == Op::matmul && b.rank(node.inputs[1]) == node.rank()) return path;
  if (depth == 0) return std::nullopt;
  const std::ptrdiff_t own = std::ssize(path.steps);
  const auto follow = [&](Id operand) {
    path.at = operand;
    return match_scores(b, factors, path, depth - 1);
  };
  if (const std::optional<Factor> scaled = factors.match(b, id)) {
    std::optional<Path> whole = follow(scaled->x);
    if (!whole) return std::nullopt;
    if (whole->has_bias) {
      const double factor = scaled->value.value_or(0);
      if (!(factor >= kLeastLateFactor && factor <= 1)) return std::nullopt;
      whole->steps.insert(whole->steps.begin() + own, {.id = id, .factor = factor});
    }
    if (whole->cap != 0 && scaled->value.value_or(0) == 0) return std::nullopt;
    whole->factors.push_back(*scaled);
    whole->cap *= std::abs(scaled->value.value_or(1));
    return whole;
  }
  if (node.is(Fn::tanh)) {
    std::optional<Path> whole = follow(node.inputs[0]);
    if (!whole || whole->has_bias || whole->cap != 0) return std::nullopt;
    whole->cap = 1;
    return whole;
  }
  if (node.op != Op::map || !ir::is_among(node.fn, {Fn::add, Fn::sub, Fn::select, Fn::max})) return std::nullopt;
  const int first = node.is(Fn::select) ? 1 : 0;
  path.steps.push_back({id});
  std::optional<Path> left = follow(node.inputs[first]);
  std::optional<Path> right = follow(node.inputs[first + 1]);
  if (left.has_value() == right.has_value()) return std::nullopt;
  const Id other = node.inputs[left ? first + 1 : first];
  const int position = left ? first : first + 1;
  std::optional<Path>& whole = left ? left : right;
  if (node.is(Fn::sub) && position != 0) return std::nullopt;
  if (node.is(Fn::select) || node.is(Fn::max)) {
    const double fill = factors.number(b, other).value_or(0);
    const bool masks = fill <= masking_bias(b.dtype(other));
    if (node.is(Fn::max) ? !masks || !whole->has_bias : !masks && !(fill <= path.highest_fill)) return std::nullopt;
    whole->steps[own].fill = fill;
    whole->has_mild_fill = whole->has_mild_fill || !masks;
  }
  whole->steps[own].position = position;
  whole->has_bias = true;
  return whole;
}

/// Of a sum or a difference.
Id added_by(Builder& b, const Step& step) {
  const Id other = b[step.id].inputs[1 - step.position];
  return b[step.id].is(Fn::sub) ? b.map(Fn::neg, {other}) : other;
}

/// Whether all that masks is selections of one number, and no bias follows one. A row without a visible key then has
/// equal weights, whatever that number is.
bool has_one_fill(Builder& b, const Path& path) {
  std::optional<double> fill;
  bool has_added = false;
  return std::ranges::all_of(path.steps, [&](const Step& step) {
    if (ir::is_view(b[step.id].op) || step.factor != 0) return true;
    if (b[step.id].is(Fn::add) || b[step.id].is(Fn::sub)) {
      const Masking masking = masking_of(b, added_by(b, step));
      has_added = true;
      return !masking.finite && !masking.infinite;
    }
    if (!fill) fill = step.fill;
    return b[step.id].is(Fn::select) && step.fill == fill && !has_added;
  });
}

const Expr& rows_of(const Shape& shape) { return shape[shape.size() - 2]; }

bool repeats_rows(const Builder& b, const Node& view) {
  return view.op == Op::broadcast &&
         !std::equal(view.shape.begin(), view.shape.end() - 1, b.shape(view.inputs[0]).begin());
}

/// Whether the rows are grouped as the first product has them wherever they are repeated, and at the end.
bool keeps_its_rows(const Builder& b, const Path& path, const Shape& last) {
  Expr rows = rows_of(b.shape(path.at));
  for (const Step& step : std::views::reverse(path.steps)) {
    const Node& node = b[step.id];
    if (!repeats_rows(b, node)) continue;
    if (!seem_equal(b, rows_of(b.shape(node.inputs[0])), rows)) return false;
    rows = rows_of(node.shape);
  }
  return seem_equal(b, rows_of(last), rows);
}

/// Moves a constant factor of q or k into the scale.
Id without_factor(Builder& b, Factors& factors, Id operand, std::vector<Factor>& scale) {
  const Id base = ir::base_of(b, operand);
  const std::optional<Factor> scaled = factors.match(b, base);
  if (!scaled || b.dtype(scaled->x) != b.dtype(base)) return operand;
  // A constant far from 1 may be what keeps the operand within 16 bits. One that comes from a size may not be known.
  const double size = b[scaled->number].op == Op::constant ? std::abs(scaled->value.value_or(0)) : 1;
  if (size < 0x1p-5 || size > 1 || std::isnan(size)) return operand;
  scale.push_back(*scaled);
  return ir::replay_views(b, operand, base, scaled->x);
}

/// `operand` in `dtype`, if it was only widened from that. Scores and sums are float32 anyway.
Id unwidened(Builder& b, Id operand, DType dtype) {
  const Id base = ir::base_of(b, operand), narrow = before_widening(b, base);
  return narrow != base && b.dtype(narrow) == dtype ? ir::replay_views(b, operand, base, narrow) : operand;
}

/// The product of factors that are not all known, rounded as that of known ones is.
Id open_scale(Builder& b, const std::vector<Factor>& factors) {
  const Id one = b.scalar(DType::f64, 1);
  Id scale = one;
  for (const Factor& factor : factors) {
    const Id number = b.reshape(b.cast(factor.number, DType::f64), {});
    scale = b.map(Fn::mul, {scale, factor.divides ? b.map(Fn::div, {one, number}) : number});
  }
  return b.cast(b.cast(scale, DType::f32), DType::f64);
}

/// The batch axes of `shape`, and then a matrix.
Shape with_matrix(Shape shape, const Expr& rows, const Expr& columns) {
  shape[shape.size() - 2] = rows;
  shape.back() = columns;
  return shape;
}

/// Values that mask stay as they are. A choice stays one, so that it is still known what it can give.
Id times(Builder& b, Id bias, double factor, int depth = kLongestChain) {
  const Node node = b[bias];
  const auto of = [&](int operand) { return times(b, node.inputs[operand], factor, depth - 1); };
  if (const std::optional<double> value = ir::uniform_value(b, bias)) {
    const double scaled =
        *value <= masking_bias(node.dtype) ? std::min(*value, masking_bias(DType::f32)) : *value * factor;
    return b.broadcast(b.scalar(DType::f32, scaled), node.shape);
  }
  if (depth > 0 && ir::is_view(node.op)) return ir::replay_views(b, bias, node.inputs[0], of(0));
  if (depth > 0 && node.is(Fn::select)) {
    const Id first = of(1);
    return b.map(Fn::select, {node.inputs[0], first, of(2)}, DType::f32);
  }
  const Id masks = b.map(Fn::less_equal, {bias, b.scalar(DType::f32, masking_bias(b.dtype(bias)))});
  const Id lowest = b.map(Fn::min, {bias, b.scalar(DType::f32, masking_bias(DType::f32))}, DType::f32);
  return b.map(Fn::select, {masks, lowest, b.map(Fn::mul, {bias, b.scalar(DType::f32, factor)}, DType::f32)});
}

/// What the attention takes, as the steps of a path are applied to it in place of the scores.
struct Operands {
  /// Both have the head's size last.
  Id q, k;
  /// Added in order. The last addition is left to the attention, so its result need not be stored.
  std::vector<Id> biases{};

  /// The scores have `shape`.
  void regroup(Builder& b, const Shape& shape) {
    const Expr depth = b.shape(q).back();
    q = b.reshape(q, with_matrix(shape, rows_of(shape), depth));
    k = b.reshape(k, with_matrix(shape, rows_of(b.shape(k)), depth));
  }

  void apply(Builder& b, const Step& step) {
    if (step.factor == 0) return ir::is_view(b[step.id].op) ? apply_view(b, b[step.id]) : apply_bias(b, step);
    for (Id& bias : biases) bias = times(b, bias, step.factor);
  }

  void apply_view(Builder& b, const Node& view) {
    const Shape& source = b.shape(view.inputs[0]);
    for (Id& bias : biases) bias = view.op == Op::reshape ? b.reshape(bias, view.shape) : b.broadcast(bias, view.shape);
    if (view.op == Op::reshape) {
      // A run checks what only seemed equal, unless there is no score.
      const Expr any = min(product(source), 1);
      return b.require_equal(view.shape.back() * any, source.back() * any,
                             "a reshape mixes the rows of attention's scores");
    }
    if (!repeats_rows(b, view)) return;
    regroup(b, source);
    const Expr depth = b.shape(q).back();
    q = b.broadcast(q, with_matrix(view.shape, rows_of(view.shape), depth));
    k = b.broadcast(k, with_matrix(view.shape, rows_of(b.shape(k)), depth));
  }

  void apply_bias(Builder& b, const Step& step) {
    const Node& node = b[step.id];
    if (biases.size() == 2) biases = {b.map(Fn::add, biases, DType::f32)};
    if (node.is(Fn::select)) return apply_selection(b, step);
    if (node.is(Fn::max)) {
      biases = {b.map(Fn::max, {biases[0], node.inputs[1 - step.position]})};
    } else {
      biases.push_back(added_by(b, step));
    }
  }

  void apply_selection(Builder& b, const Step& step) {
    std::vector<Id> choices = b[step.id].inputs;
    choices[step.position] = biases.empty() ? b.scalar(DType::f32, 0) : biases[0];
    // As a bias, a fill such as the lowest float16 would not swallow a score, as the selection does.
    Id& fill = choices[3 - step.position];
    if (std::isinf(step.fill) && ir::uniform_value(b, fill) != step.fill) fill = b.scalar(DType::f32, step.fill);
    if (step.fill > masking_bias(DType::f32)) fill = b.scalar(DType::f32, std::numeric_limits<float>::lowest());
    biases = {b.map(Fn::select, choices, DType::f32)};
  }
};

/// A softmax subtracts each row's largest score anyway.
Id before_shift(const Builder& b, Id scores) {
  if (!b[scores].is(Fn::sub)) return scores;
  const Id x = b[scores].inputs[0];
  const Node& largest = b[before_broadcast(b, b[scores].inputs[1])];
  const bool shifts = largest.op == Op::reduce && largest.fn == Fn::max && largest.inputs[0] == x &&
                      largest.as<ir::attr::Reduce>().axes == Ints{largest.rank() - 1};
  return shifts ? x : scores;
}

/// If `weights` is a softmax in which the keys that its operand masks are set to 0 again: that softmax.
std::optional<Id> before_second_masking(const Builder& b, Id weights) {
  const Node& zeroing = b[weights];
  for (int kept = 1; zeroing.is(Fn::select) && kept <= 2; ++kept) {
    const Node& softmax = b[zeroing.inputs[kept]];
    if (softmax.op != Op::softmax || !is_number(b, zeroing.inputs[3 - kept], 0)) continue;
    const Node& masking = b[softmax.inputs[0]];
    if (masking.is(Fn::select) && masking.inputs[0] == zeroing.inputs[0] &&
        ir::uniform_value(b, masking.inputs[3 - kept]).value_or(0) < 0)
      return zeroing.inputs[kept];
  }
  return std::nullopt;
}

/// No weight is infinite, so the rest of nan_to_num changes none.
Id before_replacing_infinities(const Builder& b, Id id) {
  const auto is_infinite = [&](Id x) { return std::isinf(ir::uniform_value(b, x).value_or(0)); };
  for (Id at = id, tested = -1; b[at].is(Fn::select); at = b[at].inputs[2]) {
    const auto test = match_either(b, b[at].inputs[0], Fn::equal, is_infinite);
    if (!test) return b[at].inputs[2] == tested ? at : id;
    const Id x = before_widening(b, test->second);
    if (tested >= 0 && x != tested) break;
    tested = x;
  }
  return id;
}

/// Whether `condition` marks the rows in which the operand of the softmax `weights` is all -inf.
bool marks_empty_rows(const Builder& b, Id condition, Id weights) {
  const auto unbroadcast = [&](Id id) { return b[id].op == Op::broadcast ? b[id].inputs[0] : id; };
  const auto test = match_either(b, unbroadcast(condition), Fn::equal, [&](Id operand) {
    return ir::uniform_value(b, operand) != -std::numeric_limits<double>::infinity();
  });
  if (!test || b[weights].op != Op::softmax) return false;
  const Node& largest = b[unbroadcast(test->first)];
  return largest.op == Op::reduce && largest.fn == Fn::max && largest.inputs[0] == b[weights].inputs[0] &&
         largest.as<ir::attr::Reduce>().axes == Ints{largest.rank() - 1};
}

}  // namespace

std::optional<Id> recognise_softmax(Builder& b, Id id) {
  if (!b[id].is(Fn::div)) return std::nullopt;
  const Id weights = b[id].inputs[0];
  const Node& total = b[before_broadcast(b, b[id].inputs[1])];
  if (!b[weights].is(Fn::exp) || total.op != Op::reduce || total.fn != Fn::add || total.inputs[0] != weights ||
      total.as<ir::attr::Reduce>().axes != Ints{total.rank() - 1})
    return std::nullopt;
  const Id shifted = b[weights].inputs[0], scores = before_shift(b, shifted);
  if (scores == shifted || b.dtype(scores) != b.dtype(id)) return std::nullopt;
  return b.softmax(scores);
}

std::optional<Id> recognise_attention(Builder& b, Id id, Factors& factors) {
  const Node& node = b[id];
  if (node.op != Op::matmul || b.rank(node.inputs[1]) != node.rank()) return std::nullopt;
  Path start{node.inputs[0]};
  if (node.dtype == DType::f16) start.highest_fill = masking_bias(DType::f16);
  start.skip_transparent(b);
  start.at = before_replacing_infinities(b, start.at);
  const std::vector<Id>& choice = b[start.at].inputs;
  const bool zeroes = b[start.at].is(Fn::select) && is_number(b, choice[1], 0);
  const bool nan_guard = zeroes && b[choice[0]].is(Fn::is_nan) && b[choice[0]].inputs[0] == choice[2];
  const bool empty_guard = zeroes && marks_empty_rows(b, choice[0], choice[2]);
  if (nan_guard || empty_guard) {
    start.at = choice[2];
    start.skip_transparent(b);
  }
  const std::optional<Id> masked_twice = nan_guard || empty_guard ? std::nullopt : before_second_masking(b, start.at);
  start.at = masked_twice.value_or(start.at);
  const Node& softmax = b[start.at];
  const auto repeats_weights = [&](const Step& step) {
    return b[step.id].op == Op::broadcast && b.shape(step.id).back() != b.shape(b[step.id].inputs[0]).back();
  };
  if (softmax.op != Op::softmax || std::ranges::any_of(start.steps, repeats_weights)) return std::nullopt;
  start.at = empty_guard ? softmax.inputs[0] : before_shift(b, softmax.inputs[0]);
  std::optional<Path> path = match_scores(b, factors, start, kLongestChain);
  const Shape& scores = b.shape(node.inputs[0]);
  if (!path || !keeps_its_rows(b, *path, scores)) return std::nullopt;
  if (path->has_mild_fill && !has_one_fill(b, *path)) return std::nullopt;
  if (masked_twice) {
    if (std::ranges::count_if(path->steps, [&](const Step& step) { return b[step.id].op == Op::map; }) != 1)
      return std::nullopt;
    // A row without a visible key has zeros, as one of -inf has under a guard.
    path->steps[start.steps.size()].fill = -std::numeric_limits<double>::infinity();
  }
  if (path->cap != 0 && !ir::fits_attention_cap(path->cap)) return std::nullopt;

  const Node& product = b[path->at];
  const DType dtype = is_half(product.dtype) ? product.dtype : node.dtype;
  const Id v = unwidened(b, node.inputs[1], dtype);
  if (product.keep_fp32 != node.keep_fp32 || softmax.keep_fp32 != node.keep_fp32) return std::nullopt;
  const Id q = unwidened(b, without_factor(b, factors, product.inputs[0], path->factors), dtype);
  const Id k = unwidened(b, without_factor(b, factors, product.inputs[1], path->factors), dtype);
  if (b.dtype(q) != dtype || b.dtype(k) != dtype || b.dtype(v) != dtype) return std::nullopt;

  const int last = product.rank() - 1;
  Operands operands{q, b.permute(k, ir::moved_axis(last + 1, last, last - 1))};
  // A factor changes no mask, and would hide those of keys.
  Operands unscaled = operands;
  for (const Step& step : std::views::reverse(path->steps)) {
    operands.apply(b, step);
    if (step.factor == 0) unscaled.apply(b, step);
  }
  operands.regroup(b, scores);
  // There is one score for each value. So a broadcast can have repeated a single key only if the values are more.
  if (const Expr& keys = rows_of(b.shape(v)); !seem_equal(b, rows_of(b.shape(operands.k)), keys))
    operands.k = b.broadcast(operands.k, with_matrix(scores, keys, b.shape(operands.k).back()));
  std::vector<Id> more = operands.biases;
  if (const std::optional<Id> first_key = first_visible_key(b, unscaled.biases)) more.push_back(*first_key);
  double scale = 1;
  if (std::ranges::all_of(path->factors, [](const Factor& factor) { return factor.value.has_value(); })) {
    for (const Factor& factor : path->factors) scale *= factor.value.value_or(1);
  } else {
    more.push_back(b.broadcast(open_scale(b, path->factors), with_matrix(scores, 1, 1)));
  }
  ir::attr::Attention attributes{.scale = static_cast<float>(scale),
                                 .cap = static_cast<float>(path->cap),
                                 .nan_guard = nan_guard,
                                 .empty_guard = empty_guard || masked_twice};
  attributes.order.key_block = ir::kUndecidedKeyBlock;
  return b.cast(b.attention(operands.q, operands.k, v, more, attributes), node.dtype);
}

}  // namespace isobit::canonical
