// What follows from positions alone. With fixed sizes such tensors are constants; with open ones they are formulas.
#pragma once

#include <optional>

#include "ir/builder.hpp"
#include "schedule/indexing.hpp"

namespace isobit::schedule {

/// Whether that is certain.
bool is_inside(const Expr& position, const Expr& size);

/// The element of an int64 or bool tensor at `index`, if it certainly is a short formula of that index and the sizes.
std::optional<Expr> formula_at(const ir::Builder& b, ir::Id id, const Index& index);

/// If `x` is the same everywhere or counts upwards along one axis, a tensor that computes just that. Otherwise `x`.
ir::Id as_positions(ir::Builder& b, ir::Id x);

/// Replaces integers and bools by what they are proved to be, and lookups by positions by views. Exporters spell a
/// mask as lookups of its parts, which would hide from attention that it is causal, or the same for all queries.
ir::Graph simplify_positions(ir::Graph graph);

}  // namespace isobit::schedule
