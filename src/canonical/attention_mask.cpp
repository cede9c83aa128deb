#include "canonical/attention_mask.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <ranges>
#include <set>

#include "ir/broadcasting.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

/// No mask is built in more steps than this. What lies further upstream is a leaf.
constexpr int kDeepestMask = 24;

/// A bound on the magnitudes of arithmetic on constants and positions, such as ALiBi's. Infinite if none is known.
double largest_magnitude(const Builder& b, Id id, int& budget) {
  constexpr double kNone = std::numeric_limits<double>::infinity();
  // More than any rounding adds.
  constexpr double kSlack = 1.01;
  const Node& node = b[ir::base_of(b, id)];
  if (--budget < 0) return kNone;
  if (node.dtype == DType::boolean) return 1;
  if (node.op == Op::iota) return static_cast<double>(node.shape[0].bounds().high);
  const auto of = [&](int operand) { return largest_magnitude(b, node.inputs[operand], budget); };
  double bound = kNone;
  if (node.op == Op::constant) {
    bound = 0;
    for (std::int64_t i = 0; i < node.data.elements(); ++i) {
      const double magnitude = std::abs(real_at(node.data, i));
      bound = std::isnan(magnitude) ? kNone : std::max(bound, magnitude);
    }
  } else if (node.is(Fn::add) || node.is(Fn::sub) || node.is(Fn::min) || node.is(Fn::max)) {
    bound = kSlack * (of(0) + of(1));
  } else if (node.is(Fn::mul)) {
    bound = kSlack * of(0) * of(1);
  } else if (node.is(Fn::cast) || node.is(Fn::neg) || node.is(Fn::abs) || node.op == Op::copy ||
             node.op == Op::gather) {
    bound = kSlack * of(0);
  }
  // Only int64 is sure not to wrap, and only these floats not to overflow.
  if (node.dtype == DType::i64) return bound < 0x1p63 ? bound : 0x1p63;
  if (!is_float(node.dtype)) return 0x1p64;
  return !is_quantised(node.dtype) && bound < -masking_bias(node.dtype) ? bound : kNone;
}

Masking possible_masking(const Builder& b, Id id, double threshold, int& budget) {
  constexpr Masking kUnknown{true, true};
  const Node& node = b[ir::base_of(b, id)];
  if (--budget < 0) return kUnknown;
  if (!is_float(node.dtype)) return threshold >= -65504 && node.dtype != DType::boolean ? kUnknown : Masking{};
  Masking found;
  if (node.op == Op::constant) {
    for (std::int64_t i = 0, count = node.data.elements(); i < count; ++i) {
      const double value = node.dtype == DType::f32 ? node.data.as<float>()[i] : real_at(node.data, i);
      if (value <= threshold) (std::isinf(value) ? found.infinite : found.finite) = true;
    }
    return found;
  }
  std::span sources(node.inputs);
  if (node.is(Fn::select)) {
    sources = sources.subspan(1);
  } else if (node.op == Op::gather) {
    sources = sources.first(1);
  } else if (!node.is(Fn::cast) && node.op != Op::pad && node.op != Op::copy) {
    return largest_magnitude(b, id, budget) < -threshold ? Masking{} : kUnknown;
  }
  for (const Id source : sources) {
    // Rounding may carry a value over the threshold, or to infinity.
    const bool rounds = b.dtype(source) != node.dtype && size_of(b.dtype(source)) >= size_of(node.dtype);
    const Masking part = possible_masking(b, source, rounds ? -65000 : threshold, budget);
    found = {found.infinite || part.infinite || (rounds && part.finite), found.finite || part.finite};
  }
  return found;
}

class Unrepeater {
 public:
  Unrepeater(Builder& b, const std::function<Id(Id)>& leaf) : b_(b), leaf_(leaf) {}

  /// `views` are still to be applied, the last one first.
  Id rebuild(Id id, std::vector<Id> views, int depth) {
    for (; ir::is_view(b_[id].op) && b_[id].op != Op::window; id = b_[id].inputs[0]) views.push_back(id);
    const std::pair key(id, views);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    const Node& node = b_[id];
    if (node.op == Op::map && depth < kDeepestMask) {
      std::vector<Id> operands;
      operands.reserve(node.inputs.size());
      for (const Id input : node.inputs) operands.push_back(rebuild(input, views, depth + 1));
      return known_[key] = b_.map(node.fn, operands, node.dtype);
    }
    for (const Id view : views | std::views::reverse) id = viewed(id, b_[view]);
    return known_[key] = leaf_ ? leaf_(id) : id;
  }

 private:
  /// `x` is the view's input, but for axes of size 1 along which that repeats.
  Id viewed(Id x, const Node& view) {
    if (view.op == Op::permute) return b_.permute(x, view.as<ir::attr::Permute>().order);
    if (view.op == Op::reshape) return reshaped(x, b_.shape(view.inputs[0]), view.shape);
    Shape sizes = view.shape;
    Shape starts = view.exprs;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (b_.shape(x)[axis] != 1) continue;
      sizes[axis] = 1;
      if (view.op == Op::slice) starts[axis] = 0;
    }
    return view.op == Op::slice ? b_.slice(x, starts, sizes, view.as<ir::attr::Slice>().steps) : b_.broadcast(x, sizes);
  }

  Id reshaped(Id x, Shape from, Shape to) {
    for (const ir::AxisRun& run : ir::matching_runs(from, to)) {
      const std::span own = std::span(b_.shape(x)).subspan(run.from_begin, run.from_end - run.from_begin);
      if (product(own) != 1) continue;
      std::ranges::fill(std::span(from).subspan(run.from_begin, own.size()), 1);
      std::ranges::fill(std::span(to).subspan(run.to_begin, run.to_end - run.to_begin), 1);
    }
    return b_.reshape(b_.broadcast(x, from), to);
  }

  Builder& b_;
  const std::function<Id(Id)>& leaf_;
  std::map<std::pair<Id, std::vector<Id>>, Id> known_;
};

/// Takes unrepeated biases apart into conditions that a visible key must all meet, and keeps the masks of keys.
class KeyMasks {
 public:
  KeyMasks(Builder& b, bool single_query) : b_(b), single_query_(single_query) {}

  void add_bias(Id id) {
    id = without_broadcast(id);
    const Node& node = b_[id];
    if (!biases_.insert(id).second) return;
    if (node.is(Fn::select) && (masks(node.inputs[1]) || masks(node.inputs[2]))) {
      const bool shows_first = masks(node.inputs[2]);
      add_bias(node.inputs[shows_first ? 1 : 2]);
      add_condition(node.inputs[0], shows_first);
    } else if (node.is(Fn::add) || node.is(Fn::min) || (node.is(Fn::cast) && is_float(b_.dtype(node.inputs[0])))) {
      for (const Id input : node.inputs) add_bias(input);
    } else if (const std::optional<int> side = is_mixed(id) ? factor_or_floor(node) : std::nullopt) {
      const Id other = node.inputs[1 - *side];
      node.is(Fn::mul) && masks(node.inputs[*side]) ? add_condition(other, false) : add_bias(other);
    } else if (is_mask_of_keys(id)) {
      const Masking masking = masking_of(b_, id);
      if (masking.finite || masking.infinite)
        keep(b_.map(Fn::less_equal, {id, b_.scalar(compute_type(node.dtype), masking_bias(node.dtype))}), false);
    }
  }

  [[nodiscard]] std::optional<Id> visible() const { return visible_; }

 private:
  [[nodiscard]] Id without_broadcast(Id id) const { return b_[id].op == Op::broadcast ? b_[id].inputs[0] : id; }

  [[nodiscard]] bool masks(Id fill) const {
    return ir::uniform_value(b_, fill).value_or(0) <= masking_bias(b_.dtype(fill));
  }

  /// Which operand of a product or a maximum is the same for all keys.
  [[nodiscard]] std::optional<int> factor_or_floor(const Node& node) const {
    for (int side = 0; (node.is(Fn::mul) || node.is(Fn::max)) && side < 2; ++side) {
      const Id operand = without_broadcast(node.inputs[side]);
      if (node.is(Fn::mul) ? b_.shape(operand).back() == 1 : masks(operand)) return side;
    }
    return std::nullopt;
  }

  /// Whether `id` is a map of more than masks of keys, so that it must be taken apart to find them.
  [[nodiscard]] bool is_mixed(Id id) const {
    if (b_[id].op != Op::map) return false;
    if (!is_mask_of_keys(id)) return true;
    std::set<Id> visited;
    for (std::vector<Id> pending{id}; single_query_ && !pending.empty();) {
      const Id next = without_broadcast(pending.back());
      pending.pop_back();
      if (b_.shape(next).back() == 1 || !visited.insert(next).second) continue;
      if (!is_mask_of_keys(next)) return true;
      if (b_[next].op == Op::map) pending.insert(pending.end(), b_[next].inputs.begin(), b_[next].inputs.end());
    }
    return false;
  }

  /// Takes apart logic that is spelt as arithmetic on zeros and ones. Returns whether `node` is such.
  bool add_arithmetic(const Node& node, bool value) {
    const auto is = [&](int side, double number) { return ir::uniform_value(b_, node.inputs[side]) == number; };
    if (node.is(Fn::cast) || (value && (node.is(Fn::mul) || node.is(Fn::bit_and)))) {
      for (const Id input : node.inputs) add_condition(input, value);
      return true;
    }
    for (int side = 0; side < 2 && node.inputs.size() == 2; ++side) {
      const Id other = node.inputs[1 - side];
      const bool negates = (node.is(Fn::equal) && is(side, 0)) || (node.is(Fn::sub) && side == 0 && is(0, 1));
      // transformers once added the mask of keys to the causal bias, which is 0 where a key is visible.
      const bool keeps = (node.is(Fn::equal) && is(side, 1)) || (node.is(Fn::less) && side == 0 && is(0, 0)) ||
                         (value && node.is(Fn::add) && biases_.contains(without_broadcast(node.inputs[side])));
      if (!negates && !keeps) continue;
      add_condition(other, value != negates);
      return true;
    }
    return false;
  }

  /// For a visible key, `value` is whether `id` differs from 0.
  void add_condition(Id id, bool value) {
    id = without_broadcast(id);
    const Node& node = b_[id];
    if (!seen_.emplace(id, value).second) return;
    const bool of_bools = node.op == Op::map && b_.dtype(node.inputs.back()) == DType::boolean;
    const bool splits =
        value ? node.is(Fn::bit_and) || node.is(Fn::min) || node.is(Fn::mul) : node.is(Fn::bit_or) || node.is(Fn::max);
    if (of_bools && splits) {
      for (const Id input : node.inputs) add_condition(input, value);
      return;
    }
    for (int side = 0; of_bools && (node.is(Fn::equal) || node.is(Fn::bit_xor)) && side < 2; ++side) {
      if (const std::optional<double> other = ir::uniform_value(b_, node.inputs[1 - side]))
        return add_condition(node.inputs[side], ((*other != 0) == node.is(Fn::equal)) == value);
    }
    if (is_mixed(id) && add_arithmetic(node, value)) return;
    if (is_mask_of_keys(id)) keep(b_.cast(id, DType::boolean), value);
  }

  void keep(Id condition, bool value) {
    if (!value) condition = b_.map(Fn::equal, {condition, b_.scalar(DType::boolean, 0)});
    visible_ = visible_ ? b_.map(Fn::bit_and, {*visible_, condition}) : condition;
  }

  /// A single query's window looks like padding, but for being computed from positions.
  [[nodiscard]] bool is_mask_of_keys(Id id) const {
    const Shape& shape = b_.shape(id);
    if (shape.back() == 1 || shape[shape.size() - 2] != 1) return false;
    std::set<std::pair<Id, bool>> visited;
    for (std::vector<std::pair<Id, bool>> pending{{id, single_query_}}; !pending.empty();) {
      const auto [next, along_keys] = pending.back();
      pending.pop_back();
      const Node& node = b_[next];
      if (!visited.emplace(next, along_keys).second || (along_keys && node.shape.back() == 1)) continue;
      if (node.op == Op::input) return true;
      for (const Id input : node.inputs)
        pending.emplace_back(input, along_keys && (node.op == Op::map || node.op == Op::broadcast));
    }
    return false;
  }

  Builder& b_;
  bool single_query_;
  std::set<Id> biases_;
  std::set<std::pair<Id, bool>> seen_;
  std::optional<Id> visible_;
};

/// The rows of a mask that is broadcast over the queries, if it is open whether that repeats them.
std::optional<Expr> open_rows_of(const Builder& b, Id id) {
  if (b[ir::base_of(b, id)].op == Op::iota) return std::nullopt;
  const auto rows_of = [&](Id x) { return b.rank(x) < 2 ? Expr(1) : b.shape(x)[b.rank(x) - 2]; };
  for (; b[id].op == Op::broadcast || b[id].op == Op::reshape; id = b[id].inputs[0]) {
    const Expr rows = rows_of(b[id].inputs[0]);
    if (rows == rows_of(id)) continue;
    return b[id].op == Op::broadcast && !rows.constant() ? std::optional(rows) : std::nullopt;
  }
  return std::nullopt;
}

/// Unlike a slice, this does not require that there is one.
Id first_row(Builder& b, Id x) {
  Shape after(b.rank(x), 0);
  after[b.rank(x) - 2] = 1 - b.shape(x)[b.rank(x) - 2];
  return b.pad(x, Shape(b.rank(x), 0), after, b.scalar(b.dtype(x), 0));
}

}  // namespace

double masking_bias(DType dtype) { return dtype == DType::f16 ? -65504 : static_cast<double>(-1e30F); }

Masking masking_of(const Builder& b, Id bias) {
  int budget = 4 * kDeepestMask;
  return possible_masking(b, bias, masking_bias(b.dtype(bias)), budget);
}

Id unrepeated(Builder& b, Id id, const std::function<Id(Id)>& leaf) { return Unrepeater(b, leaf).rebuild(id, {}, 0); }

bool spans_queries_and_keys(const Node& node) {
  return node.rank() >= 2 && node.shape.back() != 1 && node.shape[node.rank() - 2] != 1;
}

std::optional<Id> first_visible_key(Builder& b, std::span<const Id> biases) {
  if (biases.empty()) return std::nullopt;
  Shape shape = b.shape(biases[0]);
  const int last = static_cast<int>(shape.size()) - 1;
  const Expr queries = shape[last - 1], keys = shape[last];
  shape[last - 1] = shape[last] = 1;
  const auto first_of = [&](const std::function<Id(Id)>& leaf) -> std::optional<Id> {
    KeyMasks masks(b, queries == 1);
    for (const Id bias : biases) masks.add_bias(unrepeated(b, bias, leaf));
    const std::optional<Id> visible = masks.visible();
    if (!visible) return std::nullopt;
    const Id places = b.map(Fn::select, {*visible, b.iota(keys), b.integer(DType::i64, kLargestSize)});
    return b.broadcast(b.reduce(Fn::min, places, {last}), shape);
  };
  // A mask whose number of rows is open is one of keys whenever it repeats a single row for several queries.
  std::optional<Expr> most_rows;
  const std::optional<Id> first = first_of([&](Id leaf) {
    if (const std::optional<Expr> rows = open_rows_of(b, leaf)) most_rows = max(most_rows.value_or(*rows), *rows);
    return leaf;
  });
  if (!most_rows) return first;
  const std::optional<Id> of_single_rows =
      first_of([&](Id leaf) { return open_rows_of(b, leaf) ? first_row(b, leaf) : leaf; });
  if (!of_single_rows) return first;
  const Id repeats = b.map(Fn::less, {b.sizes({*most_rows}, {}), b.sizes({min(queries, 2)}, {})});
  return b.map(Fn::select, {repeats, *of_single_rows, first.value_or(b.integer(DType::i64, 0))});
}

}  // namespace isobit::canonical
