// Chooses among the instances of a template by an element type or a combining function.
#pragma once

#include "base/text.hpp"
#include "cpu/kernel.hpp"
#include "math/element.hpp"

namespace isobit::cpu {

template <class Element>
constexpr bool kIsQuantised = sizeof(typename Element::Stored) == 1 && std::is_same_v<typename Element::Value, float>;

/// `dtype` is not quantised.
template <template <class> class Typed>
std::unique_ptr<Kernel> prepare_for(DType dtype, const schedule::Kernel& kernel) {
  int position = 0;
#define ISOBIT_TRY(Element)                                                                           \
  if constexpr (!kIsQuantised<math::Element>) {                                                       \
    if (position++ == static_cast<int>(dtype)) return std::make_unique<Typed<math::Element>>(kernel); \
  }
  ISOBIT_ELEMENTS(ISOBIT_TRY)
#undef ISOBIT_TRY
  fail("internal error: a tensor has no type");
}

/// Calls `work` with the function add, mul, min or max.
template <class Work>
void with_combiner(ir::Fn fn, const Work& work) {
  switch (fn) {
    case ir::Fn::add: return work([](auto a, auto b) { return math::add(a, b); });
    case ir::Fn::mul: return work([](auto a, auto b) { return math::mul(a, b); });
    case ir::Fn::min: return work([](auto a, auto b) { return math::min(a, b); });
    default: return work([](auto a, auto b) { return math::max(a, b); });
  }
}

/// Calls `task(row, worker)` for each row. Short rows share a task.
template <class Task>
void for_each_row(const Invocation& invocation, std::int64_t rows, std::int64_t length, const Task& task) {
  constexpr std::int64_t kElementsPerTask = 4096;
  if (length == 0) return;
  const std::int64_t share = ceil_div(kElementsPerTask, length);
  invocation.pool.run(ceil_div(rows, share), [&](std::int64_t i, int worker) {
    for (std::int64_t row = i * share; row < std::min((i + 1) * share, rows); ++row)
      task(row, invocation.workers[worker]);
  });
}

}  // namespace isobit::cpu
