// Scan, sort and scatter: plain loops over dense tensors.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/text.hpp"
#include "cpu/kernel.hpp"
#include "math/element.hpp"

namespace isobit::cpu {
namespace {

using ir::Fn;
using schedule::Scan;
using schedule::Scatter;
using schedule::Sort;

template <class T>
T combine(Fn fn, T a, T b) {
  switch (fn) {
    case Fn::add: return math::add(a, b);
    case Fn::mul: return math::mul(a, b);
    case Fn::min: return math::min(a, b);
    case Fn::max: return math::max(a, b);
    default: return b;
  }
}

template <class Element>
class Sequential : public Kernel {
 public:
  explicit Sequential(const schedule::Kernel& kernel) : kernel_(kernel) {}

  void run(const Invocation& invocation) const override {
    const std::int64_t rows = kernel_.extents[0].evaluate(invocation.symbols);
    const std::int64_t length = kernel_.extents[1].evaluate(invocation.symbols);
    if (kernel_.is<Scatter>())
      return invocation.pool.run(1, [&](std::int64_t, int) { scatter(invocation, rows, length); });
    invocation.pool.run(length == 0 ? 0 : rows, [&](std::int64_t row, int) {
      const Stored* x = static_cast<const Stored*>(invocation.slots[0]) + row * length;
      if (kernel_.is<Scan>()) return scan(x, static_cast<Stored*>(invocation.slots[1]) + row * length, length);
      sort(x, static_cast<std::int64_t*>(invocation.slots[1]) + row * length, length);
    });
  }

 private:
  using Stored = typename Element::Stored;

  void scan(const Stored* x, Stored* result, std::int64_t length) const {
    const Fn fn = kernel_.as<Scan>().fn;
    typename Element::Value total{};
    for (std::int64_t i = 0; i < length; ++i) {
      total = i == 0 ? Element::decode(x[0]) : combine(fn, total, Element::decode(x[i]));
      result[i] = Element::encode(Element::from(total));
    }
  }

  void sort(const Stored* x, std::int64_t* order, std::int64_t length) const {
    const bool descending = kernel_.as<Sort>().descending;
    std::iota(order, order + length, 0);
    std::uint16_t comparisons = 0;
    const auto precedes = [&](std::int64_t a, std::int64_t b) {
      if (++comparisons == 0) poll_interrupt();
      return math::sorts_before(Element::decode(x[descending ? b : a]), Element::decode(x[descending ? a : b]));
    };
    // std::stable_sort would allocate.
    std::sort(order, order + length,
              [&](std::int64_t a, std::int64_t b) { return a < b ? !precedes(b, a) : precedes(a, b); });
  }

  void scatter(const Invocation& invocation, std::int64_t updates, std::int64_t length) const {
    const std::span<const Expr> indexed = std::span(kernel_.extents).subspan(2);
    const Fn fn = kernel_.as<Scatter>().fn;
    std::int64_t elements = length;
    for (const Expr& size : indexed) elements *= size.evaluate(invocation.symbols);
    auto* result = static_cast<Stored*>(invocation.slots.back());
    std::copy_n(static_cast<const Stored*>(invocation.slots[0]), elements, result);
    for (std::int64_t update = 0; update < updates; ++update) {
      std::int64_t row = 0;
      for (std::size_t axis = 0; axis < indexed.size() && row >= 0; ++axis) {
        const std::int64_t size = indexed[axis].evaluate(invocation.symbols);
        const std::int64_t index = static_cast<const std::int64_t*>(invocation.slots[2 + axis])[update];
        row = index < -size || index >= size ? -1 : row * size + (index < 0 ? index + size : index);
      }
      const Stored* values = static_cast<const Stored*>(invocation.slots[1]) + update * length;
      for (std::int64_t i = 0; row >= 0 && i < length; ++i) {
        Stored& target = result[row * length + i];
        target = Element::encode(Element::from(combine(fn, Element::decode(target), Element::decode(values[i]))));
      }
    }
  }

  const schedule::Kernel& kernel_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_sequential(const schedule::Kernel& kernel) {
  const DType dtype = kernel.is<Scan>()   ? kernel.as<Scan>().dtype
                      : kernel.is<Sort>() ? kernel.as<Sort>().dtype
                                          : kernel.as<Scatter>().dtype;
  int position = 0;
#define ISOBIT_TRY(Element) \
  if (position++ == static_cast<int>(dtype)) return std::make_unique<Sequential<math::Element>>(kernel);
  ISOBIT_ELEMENTS(ISOBIT_TRY)
#undef ISOBIT_TRY
  fail("internal error: a tensor has no type");
}

}  // namespace isobit::cpu
