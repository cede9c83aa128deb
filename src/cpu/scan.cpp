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

}  // namespace

std::unique_ptr<Kernel> prepare_scan(const schedule::Kernel& kernel) {
  return prepare_for<Scan>(kernel.as<schedule::Scan>().dtype, kernel);
}

}  // namespace isobit::cpu
