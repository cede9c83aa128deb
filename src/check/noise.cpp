#include "check/noise.hpp"

namespace isobit::check {
namespace {

using reference::Cell;
using reference::cell_of;
using reference::real_of;

/// The width of a uniform distribution whose standard deviation is 1.
constexpr double kUnitWidth = 3.4641016151377544;

class Random {
 public:
  Random(std::uint64_t key, const Noise& noise)
      : key_(key), by_position_(noise.is_probe() ? ~0ULL : 0), width_(0x1p-64 * noise.gain()) {}

  /// Uniform in [-0.5, 0.5), times the gain.
  double operator()(double value, std::int64_t position) const {
    std::uint64_t bits =
        (std::bit_cast<std::uint64_t>(value) ^ (key_ + (position & by_position_))) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 32) * 0x94d049bb133111eb;
    return static_cast<double>(static_cast<std::int64_t>(bits)) * width_;
  }

 private:
  std::uint64_t key_, by_position_;
  double width_;
};

template <class Change>
[[gnu::always_inline]] inline void change_each(const Array& x, Change change) {
  Cell* cells = x.cells;
  for (std::int64_t i = 0, count = x.elements(); i < count; ++i) {
    const double value = real_of(cells[i]), changed = change(value, i);
    cells[i] = cell_of(std::abs(changed) <= kFloat64.largest ? changed : value);
  }
}

#ifdef __x86_64__
template <class Change>
[[gnu::target("avx512f,avx512dq")]] void change_each_avx512(const Array& x, Change change) {
  change_each(x, change);
}
#endif

/// Leaves alone what is not finite, or would not be afterwards.
template <class Change>
void change_finite(const Array& x, Change change) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512dq")) return change_each_avx512(x, change);
#endif
  change_each(x, change);
}

/// Moves each value by a rounding, unless it fits the format and its bits are 0 wherever `must_be_zero` has a 1.
void jitter(const Array& x, const Format& format, const Random& random, std::uint64_t must_be_zero) {
  change_finite(x, [=](double value, std::int64_t i) {
    const bool stays = (format.nearest(value) == value) & ((std::bit_cast<std::uint64_t>(value) & must_be_zero) == 0);
    // No rounding changes a sign.
    const double moved = std::copysign(value + random(value, i) * format.ulp(value), value);
    return stays ? value : moved;
  });
}

/// Weights are rounded again when a scale is folded into them. Only numbers of four bits, such as 0.5 or 3, are spared.
constexpr std::uint64_t kBeyondFourBits = (1ULL << 49) - 1;

}  // namespace

Array copy_of(const Array& x) {
  Array copy = Array::allocate(x.dtype, x.shape);
  reference::assign(copy, x);
  return copy;
}

void Noise::round(const Array& x, const Format& format, std::uint64_t key) const {
  if (kind_ != Kind::nearest) return jitter(x, format, {key, *this}, 0);
  change_finite(x, [format](double value, std::int64_t) { return format.nearest(value); });
}

void Noise::perturb(const reference::Interpreter& interpreter, ir::Id id, const Array& result,
                    const Array* spread) const {
  const ir::Graph& graph = interpreter.graph();
  const std::uint64_t key = mix(seed_, id);
  const Format format = storage_.format(graph, id);
  if (graph[id].op == ir::Op::constant && result.elements() > 1)
    return jitter(result, format, {key, *this}, kBeyondFourBits);
  if (spread != nullptr) {
    const Random random(~key, *this);
    const double most = is_product(graph[id]) ? shrinkage_of(graph, id, terms_of(interpreter, id), storage_) : 0;
    const double shrinkage = most * 2 * std::abs(random(0, 0));
    change_finite(result, [random, shrinkage, spreads = spread->cells](double value, std::int64_t i) {
      return value + kUnitWidth * random(value, i) * real_of(spreads[i]) - shrinkage * value;
    });
  }
  round(result, format, key);
}

Array Noise::read(const ir::Graph& graph, ir::Id id, const Array& given, bool exact) const {
  if (!is_float(given.dtype)) return given;
  Array copy = copy_of(given);
  const Format format = storage_.format(graph, id);
  if (exact) {
    round(copy, format, mix(seed_, id));
  } else {
    change_finite(copy, [format, random = Random(mix(seed_, id), *this)](double value, std::int64_t i) {
      return std::copysign(value + random(value, i) * format.ulp(value), value);
    });
  }
  return copy;
}

}  // namespace isobit::check
