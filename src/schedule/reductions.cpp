#include "schedule/reductions.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "schedule/operands.hpp"
#include "schedule/program_writer.hpp"

namespace isobit::schedule {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

/// The most terms that one kernel reduces: adjacent ones, and those along a strided axis or several axes.
constexpr std::int64_t kLongestRow = 1 << 16;
constexpr std::int64_t kLongestArea = 2048;
/// The pieces into which longer ones are cut.
constexpr std::int64_t kRowPiece = 1024, kStridedPiece = 256, kShortestPiece = 16;

DType partial_type(const Node& reduction) {
  return is_float(reduction.dtype) ? compute_type(reduction.dtype) : reduction.dtype;
}

class Cutter {
 public:
  Cutter(Builder& b, Layouts<Builder>& layouts, const Traits& traits) : b_(b), layouts_(layouts), traits_(traits) {}

  /// One kernel takes several axes by padding the inner ones to powers of two, which needs their sizes now.
  Id add(const Node& node) {
    constexpr double kMostPadding = 3;
    const Id x = node.inputs[0];
    Ints axes = node.as<ir::attr::Reduce>().axes;
    std::erase_if(axes, [&](std::int64_t axis) { return b_.shape(x)[axis] == 1; });
    if (axes.empty()) {
      const bool float_sum = node.fn == Fn::add && is_float(node.dtype);
      return float_sum ? b_.map(Fn::add, {x, b_.scalar(b_.dtype(x), 0)}, node.dtype) : b_.cast(x, node.dtype);
    }
    if (axes.size() == 1) return add_along(node, static_cast<int>(axes[0]));
    Expr terms = 1;
    for (const std::int64_t axis : axes) terms = terms * b_.shape(x)[axis];
    double padding = terms.bounds().high > kLongestArea ? 2 * kMostPadding : 1;
    for (std::size_t i = axes.size() - 1; i > 0; --i) {
      const auto size = static_cast<std::uint64_t>(b_.shape(x)[axes[i]].constant().value_or(0));
      padding *= size == 0 ? 2 * kMostPadding : static_cast<double>(std::bit_ceil(size)) / static_cast<double>(size);
      if (padding <= (traits_.pads_reductions || is_unrolled(b_, node) ? kMostPadding : 1)) continue;
      const auto inner = axes.begin() + static_cast<std::ptrdiff_t>(i);
      Node outer = node;
      outer.inputs = {b_.reduce(node.fn, x, {inner, axes.end()}, partial_type(node))};
      return add(outer);
    }
    return b_.reduce(node.fn, x, axes, node.dtype);
  }

 private:
  /// A kernel divides only its results among blocks and threads, so a long sum needs partial results.
  Id add_along(const Node& node, int axis) {
    const Id x = node.inputs[0];
    const Expr length = b_.shape(x)[axis];
    const bool is_short = length.bounds().high <= kLongestArea;
    // Where each thread takes whole vectors, axes that lie apart are worth separating at any length.
    if (is_short && traits_.pads_reductions) return b_.reduce(node.fn, x, {axis}, node.dtype);
    const Expr offset = layouts_.offset_in_base(before_maps(x), index_variables(b_.shape(x)));
    if (offset.uses_index(axis) && offset.stride_of(axis) != Expr(1)) {
      const std::int64_t run = run_of(offset, axis, length);
      const std::int64_t piece = std::gcd(run, kStridedPiece);
      if (run != 0 && piece >= kShortestPiece && !(is_short && length == piece))
        return add_in_pieces(node, axis, {floordiv(length, run), run / piece, piece});
      if (!is_short) return add_in_pieces(node, axis, {ceildiv(length, kStridedPiece), kStridedPiece});
    }
    if (length.constant().value_or(0) <= kLongestRow) return b_.reduce(node.fn, x, {axis}, node.dtype);
    return add_in_pieces(node, axis, {ceildiv(length, kRowPiece), kRowPiece});
  }

  /// What a kernel is likely to load in order to compute `x`.
  [[nodiscard]] Id before_maps(Id x) const {
    constexpr int kMostMaps = 8;
    for (int maps = 0; maps < kMostMaps && b_[x].op == Op::map; ++maps) {
      const auto whole = std::ranges::find_if(b_[x].inputs, [&](Id input) { return b_[input].op != Op::broadcast; });
      if (whole == b_[x].inputs.end()) break;
      x = *whole;
    }
    return x;
  }

  /// If the axis merges several that lie apart, as an exported group norm's does: the terms of the inner ones. Or 0.
  static std::int64_t run_of(const Expr& offset, int axis, const Expr& length) {
    for (const Expr::Term& term : offset.terms()) {
      for (const AtomPtr& atom : term.factors) {
        const std::int64_t run = atom->kind == Atom::Kind::floordiv ? atom->b.constant().value_or(0) : 0;
        if (run > 0 && atom->a.uses_index(axis) && is_multiple(length, run)) return run;
      }
    }
    return 0;
  }

  /// Splits the axis into `parts`. Aligned pieces whose length, the last part, is a power of two are whole subtrees.
  Id add_in_pieces(const Node& node, int axis, const Shape& parts) {
    const Id x = node.inputs[0];
    Shape shape = b_.shape(x);
    Shape after(shape.size(), 0);
    after[axis] = product(parts) - shape[axis];
    const Id padded = b_.pad(x, Shape(shape.size(), 0), after, b_.constant(identity_of(node.fn, b_.dtype(x))));
    Shape split = shape;
    split.insert(split.erase(split.begin() + axis), parts.begin(), parts.end());
    const std::int64_t last = axis + std::ssize(parts) - 1;
    const Id partial = b_.reduce(node.fn, b_.reshape(padded, split), {last}, partial_type(node));
    shape[axis] = product(std::span(parts).first(parts.size() - 1));
    Node rest = node;
    rest.inputs = {b_.reshape(partial, shape)};
    // The bounds of an open length say too little to cut it again.
    return shape[axis].constant() ? add(rest) : b_.reduce(node.fn, rest.inputs[0], {axis}, node.dtype);
  }

  Builder& b_;
  Layouts<Builder>& layouts_;
  const Traits& traits_;
};

}  // namespace

Id add_reduction(Builder& b, Layouts<Builder>& layouts, const Node& node, const Traits& traits) {
  return Cutter(b, layouts, traits).add(node);
}

}  // namespace isobit::schedule
