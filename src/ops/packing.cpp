#include "ops/packing.hpp"

#include <array>
#include <bit>

#include "base/text.hpp"
#include "ops/indexing.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

/// 1, radix, radix², …: `count` of them.
Value powers(Builder& builder, std::int64_t radix, std::int64_t count) {
  return map(Fn::pow, {radix, iota(builder, count)});
}

/// Replaces each number of the last axis by its `count` digits.
Value to_digits(Value numbers, std::int64_t radix, std::int64_t count) {
  const Value digits = unsqueeze(numbers, {-1}) / powers(numbers.builder(), radix, count) % radix;
  return reshape_axes(digits, numbers.rank() - 1, digits.rank(), {-1});
}

/// Makes `numbers` numbers of the digits in the last axis, which it crops or pads with zeros.
Value from_digits(Value digits, std::int64_t radix, std::int64_t count, const Expr& numbers) {
  const Value whole = pad_axis(digits, -1, 0, numbers * count - digits.size(-1), 0);
  return squeeze(sum(reshape_axes(whole, whole.rank() - 1, whole.rank(), {numbers, count}) *
                         powers(digits.builder(), radix, count),
                     {-1}),
                 {-1});
}

int bits_per_group(const Packing& packing) {
  in_range(packing.radix, 2, 256, "the radix");
  const Expr values = product(Shape(in_range(packing.group, 1, 62, "the group size"), packing.radix));
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(values.evaluate({}) - 1)));
}

std::int64_t bits_of(DType word) { return 8 * static_cast<std::int64_t>(size_of(word)); }

/// The rows of a byte matrix, read field by field from the left.
class Blocks {
 public:
  Blocks(Value bytes, std::int64_t size) : rows_(reshape(bytes, {-1, size})) {}

  Value bytes(std::int64_t count) {
    offset_ += count;
    return cast(narrow(rows_, 1, offset_ - count, count), DType::i32);
  }
  Value signed_bytes(std::int64_t count) { return cast(cast(bytes(count), DType::i8), DType::f32); }
  Value half() {
    const Value low = bytes(1);
    return widen(map(Fn::bitcast, {cast(low + bytes(1) * 256, DType::u16)}, DType::f16));
  }
  /// Codes of `bits` bits. Each run of bytes gives its lowest codes first, then its next ones.
  Value codes(std::int64_t count, std::int64_t bits, std::int64_t run) {
    const Value runs = reshape_axes(bytes(count), 1, 2, {-1, 1, run});
    const Value shifts = cast(iota(rows_.builder(), 8 / bits, 1) * bits, DType::i32);
    return reshape_axes(map(Fn::shift_right, {runs, shifts}) & ((1 << bits) - 1), 1, 4, {-1});
  }

 private:
  Value rows_;
  std::int64_t offset_ = 0;
};

Value real(Value x) { return cast(x, DType::f32); }

Value looked_up(Value codes, const Ints& table) {
  return real(gather(size_vector(codes.builder(), to_shape(table)), {codes}));
}

/// q4_0, q4_1, q5_0 and q5_1: a scale, perhaps a minimum, perhaps the fifth bits, and 32 nibbles.
template <int Bits, bool HasMinimum>
Value nibble_block(Blocks& block) {
  const Value scale = block.half();
  const OptionalValue lowest = HasMinimum ? OptionalValue(block.half()) : std::nullopt;
  const OptionalValue fifth = Bits == 5 ? OptionalValue(block.codes(4, 1, 1)) : std::nullopt;
  Value codes = block.codes(16, 4, 16);
  if (fifth) codes = codes + *fifth * 16;
  return lowest ? scale * real(codes) + *lowest : scale * real(codes - (1 << (Bits - 1)));
}

Value q8_0(Blocks& block) {
  const Value scale = block.half();
  return scale * block.signed_bytes(32);
}

Value iq4_nl(Blocks& block) {
  const Value scale = block.half();
  return scale *
         looked_up(block.codes(16, 4, 16), {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
}

Value mxfp4(Blocks& block) {
  const Value exponent = block.bytes(1);
  // The bits of 2^(exponent - 128), which is subnormal for the two lowest.
  const Value bits = select(less(exponent, 2), map(Fn::shift_left, {1 << 21, exponent}), (exponent - 1) * (1 << 23));
  return map(Fn::bitcast, {bits}, DType::f32) *
         looked_up(block.codes(16, 4, 16), {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});
}

Value q2_k(Blocks& block) {
  const Value scales = repeat_each(block.bytes(16), 1, 16);
  const Value codes = block.codes(64, 2, 32);
  const Value scale = block.half();
  return scale * real(scales & 15) * real(codes) - block.half() * real(scales / 16);
}

Value q4_k(Blocks& block) {
  const Value scale = block.half();
  const Value lowest = block.half();
  const Values six_bits = split_evenly(block.bytes(12), 1, 3);
  const auto factors = [](Value first, Value low_bits) {
    return real(repeat_each(concat({first & 63, low_bits + first / 64 * 16}, 1), 1, 32));
  };
  return scale * factors(six_bits[0], six_bits[2] & 15) * real(block.codes(128, 4, 32)) -
         lowest * factors(six_bits[1], six_bits[2] / 16);
}

Value q6_k(Blocks& block) {
  const Value low = block.codes(128, 4, 64);
  const Value codes = low + block.codes(64, 2, 32) * 16 - 32;
  const Value scales = repeat_each(block.signed_bytes(16), 1, 16);
  return block.half() * scales * real(codes);
}

struct BlockFormat {
  std::string_view name;
  std::int64_t bytes;
  Value (*decode)(Blocks&);
};

constexpr std::array<BlockFormat, 10> kBlockFormats{{{"q4_0", 18, nibble_block<4, false>},
                                                     {"q4_1", 20, nibble_block<4, true>},
                                                     {"q5_0", 22, nibble_block<5, false>},
                                                     {"q5_1", 24, nibble_block<5, true>},
                                                     {"q8_0", 34, q8_0},
                                                     {"q2_k", 84, q2_k},
                                                     {"q4_k", 144, q4_k},
                                                     {"q6_k", 210, q6_k},
                                                     {"iq4_nl", 18, iq4_nl},
                                                     {"mxfp4", 17, mxfp4}}};

}  // namespace

Value pack(Value codes, std::int64_t axis, const Packing& packing, DType word) {
  const int width = bits_per_group(packing);
  const Expr groups = ceildiv(codes.size(axis), packing.group);
  const Value numbers = from_digits(cast(move_axis(codes, axis, -1), DType::i64), packing.radix, packing.group, groups);
  const Value words =
      from_digits(to_digits(numbers, 2, width), 2, bits_of(word), ceildiv(groups * width, bits_of(word)));
  return move_axis(cast(words, word), -1, axis);
}

Value unpack(Value words, std::int64_t axis, const Packing& packing, const Expr& count) {
  const int width = bits_per_group(packing);
  const Expr groups = ceildiv(count, packing.group);
  words.builder().require_equal(words.size(axis), ceildiv(groups * width, bits_of(words.dtype())),
                                "the words do not hold that many codes");
  const Value bits = to_digits(cast(move_axis(words, axis, -1), DType::i64), 2, bits_of(words.dtype()));
  const Value codes = to_digits(from_digits(bits, 2, width, groups), packing.radix, packing.group);
  return move_axis(cast(narrow(codes, -1, 0, count), DType::u8), -1, axis);
}

Value decode_gguf(Value bytes, std::string_view format) {
  const KeepFloat32 exact(bytes.builder());
  for (const BlockFormat& candidate : kBlockFormats) {
    if (candidate.name != format) continue;
    Blocks blocks(bytes, candidate.bytes);
    return reshape(candidate.decode(blocks), {-1});
  }
  fail("the block format '{}' is not supported. Quantise the model to one of {}.", format,
       join(kBlockFormats, ", ", [](const BlockFormat& known) { return known.name; }));
}

}  // namespace isobit::ops
