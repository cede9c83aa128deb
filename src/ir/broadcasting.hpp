#pragma once

#include "base/expr.hpp"

namespace isobit::ir {

/// The size to which `a` and `b` broadcast.
///
/// In x + f(x), the exact answer names the size of x twice, so it doubles with each layer of a residual network whose
/// branches are not provably as long as their inputs. Once it is long, and the two are evidently meant to be equal,
/// this gives the shorter. A run then checks that the other broadcasts to it, as for any broadcast.
Expr broadcast_size(const Expr& a, const Expr& b);

/// Axes [from_begin, from_end) of one shape hold the same elements as axes [to_begin, to_end) of another.
struct AxisRun {
  std::size_t from_begin, from_end, to_begin, to_end;
};
/// The finest such runs that can be proved for a reshape.
std::vector<AxisRun> matching_runs(const Shape& from, const Shape& to);

}  // namespace isobit::ir
