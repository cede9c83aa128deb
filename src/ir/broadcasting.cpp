#include "ir/broadcasting.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "isobit/error.hpp"

namespace isobit::ir {
namespace {

constexpr std::int64_t kLongestExactSize = 32;
/// Networks that halve their input take multiples of a power of two, or one more.
constexpr std::array<std::int64_t, 4> kLikelySizes{4096, 4097, 26880, 26881};

std::map<int, Bounds> symbols_of(const Expr& size) {
  std::map<int, Bounds> symbols;
  size.for_each_variable([&](const Atom& symbol) { symbols[symbol.id] = symbol.bounds; });
  return symbols;
}

/// Whether two formulas of the same symbols are equal, and above 1, for some sizes that a network might take.
bool coincide(const Expr& a, const Expr& b) {
  const std::map<int, Bounds> symbols = symbols_of(a);
  const auto id_of = [](const auto& symbol) { return symbol.first; };
  if (symbols.empty() || !std::ranges::equal(symbols, symbols_of(b), {}, id_of, id_of)) return false;
  std::vector<std::int64_t> values(symbols.rbegin()->first + 1);
  for (const std::int64_t size : kLikelySizes) {
    for (const auto& [id, bounds] : symbols) values[id] = std::clamp(size, bounds.low, bounds.high);
    try {
      if (const std::int64_t value = a.evaluate(values); value > 1 && value == b.evaluate(values)) return true;
    } catch (const Error&) {
      return false;  // an overflow
    }
  }
  return false;
}

}  // namespace

Expr broadcast_size(const Expr& a, const Expr& b) {
  Expr exact = common(a, b);
  if (exact.complexity() <= kLongestExactSize || exact == a || exact == b || !coincide(a, b)) return exact;
  // A tie must not be broken by the order of the operands.
  return std::pair(a.complexity(), a.hash()) < std::pair(b.complexity(), b.hash()) ? a : b;
}

std::vector<AxisRun> matching_runs(const Shape& from, const Shape& to) {
  std::vector<AxisRun> runs;
  AxisRun run{0, 0, 0, 0};
  while (run.from_begin < from.size() || run.to_begin < to.size()) {
    // The shortest pair of runs with equal products, or else all that is left.
    run.from_end = from.size();
    run.to_end = to.size();
    Expr left = 1;
    for (std::size_t i = run.from_begin; i < from.size() && run.to_end == to.size(); ++i) {
      left = left * from[i];
      Expr right = 1;
      for (std::size_t j = run.to_begin; j + 1 < to.size() && left != 0; ++j) {
        right = right * to[j];
        if (left != right) continue;
        run.from_end = i + 1;
        run.to_end = j + 1;
        break;
      }
    }
    runs.push_back(run);
    run.from_begin = run.from_end;
    run.to_begin = run.to_end;
  }
  return runs;
}

}  // namespace isobit::ir
