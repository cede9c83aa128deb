// Running totals, in the order that ir::ScanOrder gives.
#include <type_traits>
#include <utility>

#include "cpu/elements.hpp"

namespace isobit::cpu {
namespace {

template <class Element>
class Scan : public Kernel {
 public:
  explicit Scan(const schedule::Kernel& kernel) : kernel_(kernel) {}

  void run(const Invocation& invocation) const override {
    const auto& scan = kernel_.as<schedule::Scan>();
    const std::int64_t length = kernel_.extents[1].evaluate(invocation.symbols);
    for_each_row(invocation, kernel_.extents[0].evaluate(invocation.symbols), length, [&](std::int64_t row, Worker&) {
      const Stored* x = static_cast<const Stored*>(invocation.slots[0]) + row * length;
      Stored* result = static_cast<Stored*>(invocation.slots[1]) + row * length;
      with_combiner(scan.fn, [&](auto combine) {
        if constexpr (std::is_floating_point_v<Value>) {
          if (scan.order.group != 0) return in_groups(x, result, length, combine);
        }
        in_one_chain(x, result, length, combine);
      });
    });
  }

 private:
  using Stored = typename Element::Stored;
  using Value = typename Element::Value;

  template <class Combine>
  static void in_one_chain(const Stored* x, Stored* result, std::int64_t length, Combine combine) {
    Value total{};
    for (std::int64_t i = 0; i < length; ++i) {
      total = i == 0 ? Element::decode(x[0]) : combine(total, Element::decode(x[i]));
      result[i] = Element::encode(Element::from(total));
    }
  }

  template <class Combine>
  void in_groups(const Stored* x, Stored* result, std::int64_t length, Combine combine) const {
    constexpr std::int64_t kRun = ir::kScanGroup, kGroup = kRun * kRun, kTile = kGroup * kRun;
    const auto& scan = kernel_.as<schedule::Scan>();
    const Value identity = scan.fn == ir::Fn::add ? Value(-0.0) : Value(1);
    const std::int64_t lead = scan.order.from_end ? round_up(length, kTile) - length : 0;
    Value runs = identity, groups = identity, tiles = identity;
    for (std::int64_t i = 0; i < length;) {
      const std::int64_t end = std::min(i + kRun - (i + lead) % kRun, length);
      Value terms = identity;
      for (; i < end; ++i) {
        terms = combine(terms, Element::decode(x[i]));
        result[i] = Element::encode(combine(tiles, combine(groups, combine(runs, terms))));
      }
      runs = combine(runs, terms);
      if ((i + lead) % kGroup == 0) groups = combine(groups, std::exchange(runs, identity));
      if ((i + lead) % kTile == 0) tiles = combine(tiles, std::exchange(groups, identity));
    }
  }

  const schedule::Kernel& kernel_;
};

/// A forward sum of float32 whose rows are interleaved, so that a vector takes several.
class InterleavedSum : public Kernel {
 public:
  InterleavedSum(const schedule::Kernel& kernel, const Isa& isa) : kernel_(kernel), isa_(isa) {}

  void run(const Invocation& invocation) const override {
    constexpr std::int64_t kRun = ir::kScanGroup, kGroup = kRun * kRun, kTile = kGroup * kRun, kWidest = 1024;
    const auto extent = [&](int axis) { return kernel_.extents[axis].evaluate(invocation.symbols); };
    const std::int64_t length = extent(1), inner = extent(2);
    if (inner == 0) return;
    const std::int64_t width = std::min(kWidest, round_up(ceil_div(inner, invocation.pool.size()), kWidestVector));
    const std::int64_t bands = ceil_div(inner, width);
    for_each_row(invocation, extent(0) / inner * bands, length * width, [&](std::int64_t task, Worker& worker) {
      const std::int64_t first = task % bands * width, columns = std::min(width, inner - first);
      float *runs = worker.results.get<float>(3 * width), *groups = runs + width, *tiles = groups + width;
      std::fill_n(runs, 3 * width, -0.0F);
      const auto carry = [=](float* from, float* to) {
        for (std::int64_t i = 0; i < columns; ++i) to[i] += std::exchange(from[i], -0.0F);
      };
      for (std::int64_t row = 0; row < length; row += kRun) {
        const std::int64_t offset = (task / bands * length + row) * inner + first;
        isa_.sum_run({static_cast<const float*>(invocation.slots[0]) + offset,
                      static_cast<float*>(invocation.slots[1]) + offset, inner, std::min(kRun, length - row), columns,
                      runs, groups, tiles});
        if ((row + kRun) % kGroup == 0) carry(runs, groups);
        if ((row + kRun) % kTile == 0) carry(groups, tiles);
      }
    });
  }

 private:
  const schedule::Kernel& kernel_;
  const Isa& isa_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_scan(const schedule::Kernel& kernel, const KernelOptions& options) {
  if (kernel.extents.size() > 2) return std::make_unique<InterleavedSum>(kernel, options.isa);
  return prepare_for<Scan>(kernel.as<schedule::Scan>().dtype, kernel);
}

}  // namespace isobit::cpu
