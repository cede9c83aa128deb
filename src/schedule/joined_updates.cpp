#include "schedule/joined_updates.hpp"

#include <algorithm>
#include <utility>

#include "schedule/indexing.hpp"

namespace isobit::schedule {
namespace {

/// A larger kernel takes longer than its launch.
constexpr std::int64_t kMostElements = 1 << 19;
constexpr std::size_t kMostBuffers = 32;

bool is_small(const Kernel& kernel) {
  return kernel.is<Pointwise>() && product(kernel.extents).bounds().high <= kMostElements;
}

bool is_update(const Kernel& kernel) {
  return std::ranges::any_of(stores_of(kernel), [&](int store) { return kernel.program[store].operands.size() > 1; });
}

bool writes_buffer_of(const Kernel& writer, const Kernel& other) {
  return std::ranges::any_of(stores_of(writer), [&](int store) {
    return std::ranges::count(other.buffers, writer.buffers[writer.program[store].slot]) != 0;
  });
}

/// `joint` has one index, which numbers the elements of `part` and may go beyond them.
void append(Kernel& joint, const Kernel& part) {
  const Expr number = Expr::index(0, joint.extents[0]), inside = product(part.extents) - 1 - number;
  const Index index = unflatten(number, part.extents);
  const auto renumbered = [&](const Expr& value) {
    return value.substitute([&](const Atom& variable) {
      return variable.kind == Atom::Kind::index ? std::optional(index[variable.id]) : std::nullopt;
    });
  };
  const auto first = static_cast<int>(joint.program.size());
  for (Instruction instruction : part.program) {
    instruction.offset = renumbered(instruction.offset);
    for (Expr& guard : instruction.guards) guard = renumbered(guard);
    for (int& operand : instruction.operands) operand += first;
    if (instruction.slot >= 0) {
      const int buffer = part.buffers[instruction.slot];
      instruction.slot = static_cast<int>(std::ranges::find(joint.buffers, buffer) - joint.buffers.begin());
      if (instruction.slot == std::ssize(joint.buffers)) joint.buffers.push_back(buffer);
      if (product(part.extents) != joint.extents[0]) instruction.guards.push_back(inside);
    }
    joint.program.push_back(std::move(instruction));
  }
  joint.origins.insert(joint.origins.end(), part.origins.begin(), part.origins.end());
}

std::optional<Kernel> joined(const Kernel& first, const Kernel& second) {
  if (!is_small(first) || !is_small(second) || !is_update(second) || writes_buffer_of(first, second) ||
      writes_buffer_of(second, first) || first.buffers.size() + second.buffers.size() > kMostBuffers)
    return std::nullopt;
  const Expr one = product(first.extents), other = product(second.extents);
  if (!(one - other).is_nonnegative() && !(other - one).is_nonnegative()) return std::nullopt;
  Kernel joint;
  joint.extents = {(one - other).is_nonnegative() ? one : other};
  append(joint, first);
  append(joint, second);
  std::ranges::sort(joint.origins);
  joint.origins.erase(std::ranges::unique(joint.origins).begin(), joint.origins.end());
  return joint;
}

}  // namespace

Plan with_joined_updates(Plan plan) {
  for (Kernel& kernel : std::exchange(plan.kernels, {})) {
    std::optional<Kernel> joint = plan.kernels.empty() ? std::nullopt : joined(plan.kernels.back(), kernel);
    if (joint) plan.kernels.pop_back();
    plan.kernels.push_back(joint ? std::move(*joint) : std::move(kernel));
  }
  find_lifetimes(plan);
  return plan;
}

}  // namespace isobit::schedule
