// A radix sort, or a selection where few positions are wanted.
#include <array>
#include <type_traits>
#include <utility>

#include "cpu/elements.hpp"
#include "math/ranking.hpp"

namespace isobit::cpu {
namespace {

using math::Ranked;

constexpr auto kPrecedes = [](auto a, auto b) { return math::precedes(a, b); };

/// Sorts items whose positions ascend, by the low `bytes` of their keys. The result is in `items` or in `spare`.
template <class Key>
const Ranked<Key>* sorted(Ranked<Key>* items, Ranked<Key>* spare, std::int64_t length, unsigned bytes) {
  constexpr std::int64_t kFewest = 48;
  if (length < kFewest) {
    std::sort(items, items + length, kPrecedes);
    return items;
  }
  for (unsigned shift = 0; shift < 8 * bytes; shift += 8) {
    poll_interrupt();
    const auto digit = [=](const Ranked<Key>& item) { return item.key >> shift & 255U; };
    std::array<std::uint32_t, 256> places{};
    for (const Ranked<Key>& item : std::span(items, length)) ++places[digit(item)];
    if (places[digit(items[0])] == length) continue;
    std::uint32_t total = 0;
    for (std::uint32_t& place : places) total += std::exchange(place, total);
    for (const Ranked<Key>& item : std::span(items, length)) spare[places[digit(item)]++] = item;
    std::swap(items, spare);
  }
  return items;
}

/// Finds the least keys of a row, which it is offered in the order of their positions.
template <class Key>
class Selection {
 public:
  static constexpr int kBatch = 32;
  static std::int64_t room_for(std::int64_t wanted) { return 2 * wanted + kBatch; }

  Selection(Ranked<Key>* items, std::int64_t wanted) : items_(items), wanted_(wanted) {}

  /// No greater key can be among the least.
  [[nodiscard]] Key bar() const { return bar_; }

  /// At most kBatch.
  void offer(std::span<const Key> keys, std::int64_t position) {
    for (const Key key : keys) {
      items_[count_] = {static_cast<std::uint32_t>(position++), key};
      count_ += key <= bar_ ? 1 : 0;
    }
    if (count_ < 2 * wanted_) return;
    std::nth_element(items_, items_ + wanted_ - 1, items_ + count_, kPrecedes);
    count_ = wanted_;
    // A later key that is equal comes after this one.
    bar_ = std::max<Key>(items_[wanted_ - 1].key, 1) - 1;
  }

  const Ranked<Key>* finish() {
    std::nth_element(items_, items_ + wanted_ - 1, items_ + count_, kPrecedes);
    std::sort(items_, items_ + wanted_, kPrecedes);
    return items_;
  }

 private:
  Ranked<Key>* items_;
  std::int64_t wanted_, count_ = 0;
  Key bar_ = ~Key{0};
};

/// Writes the first positions, up to `most`, at which a bool has a value. Returns their number.
std::int64_t find_positions(std::span<const std::uint8_t> bools, bool value, std::int64_t* positions,
                            std::int64_t most) {
  std::int64_t found = 0;
  for (std::int64_t i = 0; i < std::ssize(bools) && found < most; ++i) {
    positions[found] = i;
    found += (bools[i] != 0) == value ? 1 : 0;
  }
  return found;
}

template <class Element>
class Sort : public Kernel {
 public:
  explicit Sort(const schedule::Kernel& kernel) : kernel_(kernel) {}

  void run(const Invocation& invocation) const override {
    constexpr std::int64_t kLeastReduction = 16;
    const std::int64_t length = kernel_.extents[1].evaluate(invocation.symbols);
    const std::int64_t wanted = kernel_.as<schedule::Sort>().wanted.evaluate(invocation.symbols);
    const std::int64_t rows = wanted == 0 ? 0 : kernel_.extents[0].evaluate(invocation.symbols);
    for_each_row(invocation, rows, length, [&](std::int64_t row, Worker& worker) {
      const std::span x(static_cast<const Stored*>(invocation.slots[0]) + row * length, length);
      auto* result = static_cast<std::int64_t*>(invocation.slots[1]) + row * wanted;
      if constexpr (std::is_same_v<Element, math::Bool>) {
        const bool first = kernel_.as<schedule::Sort>().descending;
        const std::int64_t found = find_positions(x, first, result, wanted);
        find_positions(x, !first, result + found, wanted - found);
        return;
      }
      const Ranked<Key>* order = wanted * kLeastReduction <= length ? select(x, wanted, worker) : sort(x, worker);
      for (std::int64_t i = 0; i < wanted; ++i) result[i] = order[i].position;
    });
  }

 private:
  using Stored = typename Element::Stored;
  using Key = math::KeyOf<Element>;

  const Ranked<Key>* sort(std::span<const Stored> x, Worker& worker) const {
    const bool descending = kernel_.as<schedule::Sort>().descending;
    auto* items = worker.results.get<Ranked<Key>>(2 * std::ssize(x));
    for (std::uint32_t i = 0; i < x.size(); ++i) items[i] = {i, math::sort_key<Element>(x[i], descending)};
    return sorted(items, items + x.size(), std::ssize(x), sizeof(Stored));
  }

  const Ranked<Key>* select(std::span<const Stored> x, std::int64_t wanted, Worker& worker) const {
    constexpr int kBatch = Selection<Key>::kBatch;
    const bool descending = kernel_.as<schedule::Sort>().descending;
    Selection<Key> selection(worker.results.get<Ranked<Key>>(Selection<Key>::room_for(wanted)), wanted);
    std::array<Key, kBatch> keys{};
    std::int64_t first = 0;
    for (; first + kBatch <= std::ssize(x); first += kBatch) {
      const Key bar = selection.bar();
      int passing = 0;
      for (int i = 0; i < kBatch; ++i) {
        keys[i] = math::sort_key<Element>(x[first + i], descending);
        passing += keys[i] <= bar ? 1 : 0;
      }
      if (passing != 0) selection.offer(keys, first);
    }
    const std::span rest = x.subspan(first);
    for (std::size_t i = 0; i < rest.size(); ++i) keys[i] = math::sort_key<Element>(rest[i], descending);
    selection.offer(std::span(keys).first(rest.size()), first);
    return selection.finish();
  }

  const schedule::Kernel& kernel_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_sort(const schedule::Kernel& kernel) {
  return prepare_for<Sort>(kernel.as<schedule::Sort>().dtype, kernel);
}

}  // namespace isobit::cpu
