#include "schedule/loops.hpp"

#include <algorithm>
#include <cstdlib>

#include "schedule/indexing.hpp"

namespace isobit::schedule {
namespace {

using Kind = Instruction::Kind;

constexpr std::int64_t kFullVector = 64;

std::vector<Expr*> positions_in(Kernel& kernel) {
  std::vector<Expr*> positions;
  for (Instruction& instruction : kernel.program) {
    positions.push_back(&instruction.offset);
    for (Expr& guard : instruction.guards) positions.push_back(&guard);
  }
  return positions;
}

Expr with_indices(const Expr& expr, const Index& values) {
  return expr.substitute([&](const Atom& variable) -> std::optional<Expr> {
    if (variable.kind == Atom::Kind::index) return values[variable.id];
    return std::nullopt;
  });
}

/// The access that touches the most memory: a pointwise kernel's first store, or a reduction's first full load.
Expr leading_offset(const Kernel& kernel) {
  for (const Instruction& instruction : kernel.program) {
    const bool leads = kernel.is<Pointwise>()
                           ? instruction.kind == Kind::store
                           : instruction.kind == Kind::load &&
                                 instruction.offset.uses_index(static_cast<int>(kernel.extents.size()) - 1);
    if (leads && instruction.kind == Kind::store && instruction.operands.size() > 1)
      return flatten(index_variables(kernel.extents), kernel.extents);
    if (leads) return instruction.offset;
  }
  return 0;
}

/// How far one step of an index moves `offset`, for typical sizes.
std::int64_t typical_stride(const Expr& offset, int index) {
  constexpr std::int64_t kTypicalSize = 16;
  const auto at = [&](std::int64_t step) {
    return offset
        .substitute([&](const Atom& variable) -> std::optional<Expr> {
          if (variable.kind == Atom::Kind::index) return variable.id == index ? step : 0;
          return std::clamp(kTypicalSize, variable.bounds.low, variable.bounds.high);
        })
        .bounds()
        .low;
  };
  return std::abs(at(1) - at(0));
}

/// Keeps the indices in `order`, renumbered. The others must be unused.
void renumber(Kernel& kernel, const Ints& order) {
  Index values(kernel.extents.size(), 0);
  Shape extents;
  for (const std::int64_t old : order) {
    extents.push_back(old < 0 ? 1 : kernel.extents[old]);
    if (old >= 0) values[old] = Expr::index(static_cast<int>(extents.size()) - 1, extents.back());
  }
  for (Expr* position : positions_in(kernel)) *position = with_indices(*position, values);
  kernel.extents = extents;
}

/// Lets index `inner` run over `outer` as well, if every position depends only on outer * extent + inner.
bool merge(Kernel& kernel, int outer, int inner) {
  const Expr extent = kernel.extents[outer] * kernel.extents[inner];
  const Index variables = index_variables(kernel.extents);
  Index flat = variables;
  flat[outer] = 0;
  flat[inner] = Expr::index(inner, extent);
  const Expr split = variables[outer] * kernel.extents[inner] + variables[inner];
  const std::vector<Expr*> positions = positions_in(kernel);
  std::vector<Expr> merged;
  for (const Expr* position : positions) {
    merged.push_back(with_indices(*position, flat));
    if (merged.back().with_index(inner, split) != *position) return false;
  }
  for (std::size_t i = 0; i < positions.size(); ++i) *positions[i] = merged[i];
  kernel.extents[outer] = 1;
  kernel.extents[inner] = extent;
  return true;
}

/// The same where only `leader` does. The other positions take the index apart again.
bool merge_for(const Expr& leader, Kernel& kernel, int outer, int inner) {
  const Expr size = kernel.extents[inner];
  const std::optional<Expr> stride = leader.stride_of(inner);
  if (!stride || *stride != 1 || leader.stride_of(outer) != size) return false;
  Index values = index_variables(kernel.extents);
  kernel.extents[inner] = size * kernel.extents[outer];
  kernel.extents[outer] = 1;
  const Expr flat = Expr::index(inner, kernel.extents[inner]);
  values[outer] = floordiv(flat, size);
  values[inner] = mod(flat, size);
  for (Expr* position : positions_in(kernel)) *position = with_indices(*position, values);
  return true;
}

}  // namespace

void simplify_loops(Kernel& kernel) {
  const bool reduces = kernel.is<Reduction>();
  const int kept = static_cast<int>(kernel.extents.size()) - (reduces ? 1 : 0);
  Ints order = row_major(kept);
  std::erase_if(order, [&](std::int64_t index) { return kernel.extents[index] == 1; });
  const Expr leader = leading_offset(kernel);
  std::ranges::stable_sort(order, std::greater<>(),
                           [&](std::int64_t index) { return typical_stride(leader, static_cast<int>(index)); });
  for (std::size_t i = 1; i < order.size();) {
    if (merge(kernel, static_cast<int>(order[i - 1]), static_cast<int>(order[i]))) {
      order.erase(order.begin() + static_cast<std::ptrdiff_t>(i) - 1);
    } else {
      ++i;
    }
  }
  // The channels of a group norm's group are too few to fill a vector.
  if (reduces && order.size() > 1 && kernel.extents[order.back()].constant().value_or(kFullVector) < kFullVector &&
      merge_for(leading_offset(kernel), kernel, static_cast<int>(order.end()[-2]), static_cast<int>(order.back())))
    order.erase(order.end() - 2);
  if (order.empty()) order.push_back(-1);
  if (reduces) order.push_back(kept);
  renumber(kernel, order);
}

}  // namespace isobit::schedule
