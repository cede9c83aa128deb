// Each thread owns a stretch of the result, and applies in order the updates that reach it.
#include "cpu/elements.hpp"

namespace isobit::cpu {
namespace {

/// The row of the result that each update reaches, or -1.
void find_targets(const schedule::Kernel& kernel, const Invocation& invocation, std::span<std::int64_t> targets) {
  const std::span<const Expr> indexed = std::span(kernel.extents).subspan(2);
  std::ranges::fill(targets, 0);
  for (std::size_t axis = 0; axis < indexed.size(); ++axis) {
    const std::int64_t size = indexed[axis].evaluate(invocation.symbols);
    const auto* indices = static_cast<const std::int64_t*>(invocation.slots[2 + axis]);
    for (std::int64_t& row : targets) {
      const std::int64_t index = *indices++;
      row = row < 0 || index < -size || index >= size ? -1 : row * size + (index < 0 ? index + size : index);
    }
  }
}

template <class Element>
class Scatter : public Kernel {
 public:
  explicit Scatter(const schedule::Kernel& kernel)
      : kernel_(kernel), elements_(product(std::span(kernel.extents).subspan(1))) {}

  void run(const Invocation& invocation) const override {
    constexpr std::int64_t kElementsPerThread = 1 << 15;
    const std::int64_t updates = kernel_.extents[0].evaluate(invocation.symbols);
    const std::int64_t length = kernel_.extents[1].evaluate(invocation.symbols);
    const std::int64_t elements = elements_.evaluate(invocation.symbols);
    if (elements == 0) return;
    const std::span targets(invocation.workers[0].offsets.get<std::int64_t>(updates), updates);
    find_targets(kernel_, invocation, targets);
    const bool copies = invocation.slots[0] != invocation.slots.back();
    const std::int64_t work = (copies ? elements : 0) + updates * length;
    const std::int64_t stretches = std::min<std::int64_t>(invocation.pool.size(), ceil_div(work, kElementsPerThread));
    invocation.pool.run(stretches, [&](std::int64_t stretch, int) {
      const std::int64_t begin = elements * stretch / stretches, end = elements * (stretch + 1) / stretches;
      auto* result = static_cast<Stored*>(invocation.slots.back());
      if (copies) std::copy_n(static_cast<const Stored*>(invocation.slots[0]) + begin, end - begin, result + begin);
      const auto apply = [&](auto update) {
        for (std::int64_t number = 0; number < updates; ++number) {
          if (targets[number] < 0) continue;
          const std::int64_t start = targets[number] * length, stop = std::min(start + length, end);
          const Stored* values = static_cast<const Stored*>(invocation.slots[1]) + number * length;
          for (std::int64_t i = std::max(start, begin); i < stop; ++i) result[i] = update(result[i], values[i - start]);
        }
      };
      const ir::Fn fn = kernel_.as<schedule::Scatter>().fn;
      if (fn == ir::Fn::cast) return apply([](Stored, Stored value) { return value; });
      with_combiner(fn, [&](auto combine) {
        apply([=](Stored old, Stored value) {
          return Element::encode(Element::from(combine(Element::decode(old), Element::decode(value))));
        });
      });
    });
  }

 private:
  using Stored = typename Element::Stored;

  const schedule::Kernel& kernel_;
  Expr elements_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_scatter(const schedule::Kernel& kernel) {
  return prepare_for<Scatter>(kernel.as<schedule::Scatter>().dtype, kernel);
}

}  // namespace isobit::cpu
