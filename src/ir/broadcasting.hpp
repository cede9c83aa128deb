#pragma once

#include "base/expr.hpp"

namespace isobit::ir {

/// The size to which `a` and `b` broadcast.
///
/// In x + f(x), the exact answer names the size of x twice, so it doubles with each layer of a residual network whose
/// branches are not provably as long as their inputs. Once it is long, and the two are evidently meant to be equal,
/// this gives the shorter. A run then checks that the other broadcasts to it, as for any broadcast.
Expr broadcast_size(const Expr& a, const Expr& b);

}  // namespace isobit::ir
