#include "canonical/repetition.hpp"

#include <algorithm>
#include <numeric>

#include "ir/broadcasting.hpp"

namespace isobit::canonical {
namespace {

using ir::Op;

/// The run along axes that are taken as one. Runs of an inner axis must not reach into the next row.
std::int64_t joined_run(std::span<const Expr> sizes, std::span<const std::int64_t> runs) {
  if (std::ranges::count(runs, kWholeAxis) == std::ssize(runs)) return kWholeAxis;
  std::int64_t length = 1;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    const std::int64_t size = std::max<std::int64_t>(sizes[axis].constant().value_or(1), 1);
    length *= std::gcd(runs[axis], size);
    if (runs[axis] != kWholeAxis || sizes[axis] != size) break;
  }
  return length;
}

Ints reshaped_runs(const Shape& from, const Ints& runs, const Shape& to) {
  Ints result(to.size(), kWholeAxis);
  for (const ir::AxisRun& axes : ir::matching_runs(from, to)) {
    const std::size_t count = axes.from_end - axes.from_begin;
    std::int64_t length =
        joined_run(std::span(from).subspan(axes.from_begin, count), std::span(runs).subspan(axes.from_begin, count));
    for (std::size_t axis = axes.to_end; length != kWholeAxis && axis-- > axes.to_begin;) {
      const std::int64_t size = std::max<std::int64_t>(to[axis].constant().value_or(1), 1);
      const bool is_covered = to[axis] == size && length % size == 0;
      if (!is_covered) result[axis] = std::gcd(length, size);
      length = is_covered ? length / size : 1;
    }
  }
  return result;
}

}  // namespace

Ints repeated_runs(const ir::Builder& b, ir::Id id) {
  const ir::Node& node = b[id];
  if (node.is(ir::Fn::cast)) return repeated_runs(b, node.inputs[0]);
  Ints runs(node.rank(), 1);
  if (ir::is_view(node.op) && node.op != Op::window) {
    const Ints source = repeated_runs(b, node.inputs[0]);
    runs = node.op == Op::reshape ? reshaped_runs(b.shape(node.inputs[0]), source, node.shape) : source;
    for (int axis = 0; axis < node.rank(); ++axis) {
      if (node.op == Op::permute) runs[axis] = source[node.as<ir::attr::Permute>().order[axis]];
      const bool moves = node.op == Op::slice && (node.exprs[axis] != 0 || node.as<ir::attr::Slice>().steps[axis] != 1);
      if (moves && runs[axis] != kWholeAxis) runs[axis] = 1;
    }
  }
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (node.shape[axis] == 1) runs[axis] = kWholeAxis;
  }
  return runs;
}

}  // namespace isobit::canonical
