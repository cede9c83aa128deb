#include "ops/random.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "base/errors.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

/// The constants of SplitMix64 (Steele, Lea and Flood, 2014).
constexpr std::uint64_t kIncrement = 0x9E3779B97F4A7C15;
constexpr std::uint64_t kFirstFactor = 0xBF58476D1CE4E5B9;
constexpr std::uint64_t kSecondFactor = 0x94D049BB133111EB;

Value word(Builder& builder, std::uint64_t bits) {
  return {builder, builder.integer(DType::u64, static_cast<std::int64_t>(bits))};
}

Value shifted(Value x, int bits) { return map(Fn::shift_right, {x, word(x.builder(), bits)}); }

/// Output number `counter`, from 0, of SplitMix64 with the seed `key`.
Value split_mix(Value key, Value counter) {
  Builder& builder = key.builder();
  const auto stirred = [](Value x, int bits) { return map(Fn::bit_xor, {x, shifted(x, bits)}); };
  const Value state = key + (cast(counter, DType::u64) + word(builder, 1)) * word(builder, kIncrement);
  const Value once = stirred(state, 30) * word(builder, kFirstFactor);
  return stirred(stirred(once, 27) * word(builder, kSecondFactor), 31);
}

Value seeds_of_rows(Value seeds, const Expr& rows) {
  Builder& builder = seeds.builder();
  const Expr given = max(seeds.size(0), 1);
  builder.require_nonnegative(
      -mod(rows, given), "the first axis of the noise is no multiple of the number of seeds, so it takes one seed");
  const Value row = iota(builder, rows);
  const Expr each = max(floordiv(rows, given), 1);
  // This is row / each, exactly, and far faster than a division of integers.
  const Value owner = cast((cast(row, DType::f64) + 0.5) * (1 / full(builder, DType::f64, {}, each)), DType::i64);
  return take(seeds, owner, 0) + cast(row - owner * each, DType::u64) * word(builder, kIncrement);
}

/// Each axis in turn picks an output of the generator that the axes before it seed.
Value random_words(const Generator& generator, const Shape& shape) {
  Builder& builder = generator.seeds.builder();
  Value words = split_mix(seeds_of_rows(generator.seeds, shape.empty() ? 1 : shape[0]), generator.stream);
  for (std::size_t axis = 1; axis < shape.size(); ++axis)
    words = split_mix(with_trailing_axes(words, 1), iota(builder, shape[axis]));
  return reshape(words, shape);
}

int significant_bits(DType dtype) {
  if (!is_float(dtype)) reject("random numbers must be floats, not {}", name_of(dtype));
  return dtype == DType::f64 ? 53 : dtype == DType::f32 ? 24 : dtype == DType::f16 ? 11 : 8;
}

/// The highest `bits` bits of each word, as a fraction. Through a signed type, which processors convert faster.
Value fraction(Value words, int bits, DType dtype) {
  const Value whole = cast(shifted(words, 64 - bits), bits < 32 ? DType::i32 : DType::i64);
  return cast(whole, dtype) * std::ldexp(1.0, -bits);
}

/// Up to π / 2 in magnitude, where Taylor's series reaches float32's precision and needs no reduction of the range.
Value small_sine(Value angle) {
  if (angle.dtype() == DType::f64) return map(Fn::sin, {angle});
  const Value square = angle * angle;
  Value sum = square * (-1.0 / 39916800) + 1.0 / 362880;
  for (const double factorial : {-5040.0, 120.0, -6.0, 1.0}) sum = map(Fn::fma, {sum, square, 1 / factorial});
  return sum * angle;
}

}  // namespace

Value substream(Value stream, const Operand& number) {
  return split_mix(stream, number.as(stream.builder(), DType::i64));
}

Value uniform(const Generator& generator, const Shape& shape, DType dtype) {
  const KeepFloat32 inside(generator.seeds.builder());
  const int bits = significant_bits(dtype);
  return cast(fraction(random_words(generator, shape), bits, compute_type(dtype)), dtype);
}

/// Box and Muller's method.
Value normal(const Generator& generator, const Shape& shape, DType dtype) {
  Builder& builder = generator.seeds.builder();
  const KeepFloat32 inside(builder);
  const bool is_double = significant_bits(dtype) > 32;
  const DType real = compute_type(dtype);
  const Value words = random_words(generator, shape);
  const Value more = is_double ? split_mix(words, word(builder, 0)) : map(Fn::shift_left, {words, word(builder, 32)});
  const int bits = is_double ? 53 : 31;
  const Value radius = sqrt(log(fraction(words, bits, real) + std::ldexp(0.5, -bits)) * -2);
  return radius * small_sine((fraction(more, significant_bits(real), real) - 0.5) * std::numbers::pi);
}

Value bernoulli(const Generator& generator, Value probabilities) {
  const KeepFloat32 inside(probabilities.builder());
  const Value wide = widen(probabilities);
  return less(uniform(generator, wide.shape(), wide.dtype()), wide);
}

Value multinomial(const Generator& generator, Value logits, const Expr& count) {
  logits.expect_rank(2, 2);
  const Value x = cast(logits, DType::f64);
  const Value totals = cumulative(Fn::add, exp(x - reduce(Fn::max, x, {1})), 1);
  const Expr last = x.size(1) - 1;
  const Value drawn = uniform(generator, {x.size(0), count}, DType::f64) * narrow(totals, 1, last, 1);
  // A binary search for the number of totals that are not above it. Steps beyond the last class are never taken.
  constexpr std::int64_t kMostClasses = std::int64_t{1} << 24;
  x.builder().require_nonnegative(kMostClasses - x.size(1), "there are more than 16,777,216 classes");
  const auto reach = static_cast<std::uint64_t>(std::clamp<std::int64_t>(last.bounds().high, 0, kMostClasses - 1));
  Value found = full(x.builder(), DType::i64, drawn.shape(), 0);
  for (auto step = static_cast<std::int64_t>(std::bit_floor(reach)); step > 0; step /= 2) {
    const Value next = found + step;
    found = select(less_equal(next, last) & less_equal(take_along(totals, next - 1, 1), drawn), next, found);
  }
  return found;
}

}  // namespace isobit::ops
