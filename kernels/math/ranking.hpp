// The order of a sort, as unsigned integers: -0 equals +0, NaN is the largest, and ties keep their order.
#pragma once

#include "math/element.hpp"

namespace isobit::math {

// Rows are shorter than this.
constexpr i64 kLongestRanking = i64(1) << 31;

// An element of a row. No two are equal, so any algorithm gives the same order.
template <class Key>
struct alignas(2 * sizeof(Key)) Ranked {
  u32 position;
  Key key;

  // It comes after every element.
  ISOBIT_FN Ranked none() { return {~u32(0), ~Key(0)}; }
};

ISOBIT_FN bool precedes(Ranked<u32> a, Ranked<u32> b) {
  return (u64(a.key) << 32 | a.position) < (u64(b.key) << 32 | b.position);
}
ISOBIT_FN bool precedes(Ranked<u64> a, Ranked<u64> b) {
  return a.key < b.key || (a.key == b.key && a.position < b.position);
}

namespace detail {

template <class Key>
ISOBIT_FN Key float_key(Key bits, Key sign, Key infinity) {
  const Key magnitude = bits & (sign - 1);
  return magnitude > infinity ? sign | (sign - 1) : (bits & sign) != 0 ? sign - magnitude : sign + magnitude;
}

ISOBIT_FN u32 ascending_key(F32, float x) { return float_key<u32>(to_bits(x), 1U << 31, 0x7f800000); }
ISOBIT_FN u64 ascending_key(F64, double x) { return float_key<u64>(to_bits(x), 1ULL << 63, 0x7ffULL << 52); }
ISOBIT_FN u32 ascending_key(F16, u16 x) { return float_key<u32>(x, 0x8000, 0x7c00); }
ISOBIT_FN u32 ascending_key(BF16, u16 x) { return float_key<u32>(x, 0x8000, 0x7f80); }
ISOBIT_FN u32 ascending_key(Bool, u8 x) { return x != 0 ? 1 : 0; }
template <class Stored, class Value>
ISOBIT_FN auto ascending_key(Integer<Stored, Value>, Stored x) {
  const u64 key = u64(x) + (Stored(-1) < Stored(1) ? u64(1) << (8 * sizeof(Stored) - 1) : 0);
  if constexpr (sizeof(Stored) == 8) {
    return key;
  } else {
    return u32(key);
  }
}

}  // namespace detail

template <class Element>
using KeyOf = decltype(detail::ascending_key(Element(), typename Element::Stored()));

// Keys ascend in the order of the sort. Only as many of their low bytes are used as the element has.
template <class Element>
ISOBIT_FN KeyOf<Element> sort_key(typename Element::Stored x, bool descending) {
  using Key = KeyOf<Element>;
  constexpr Key kUsed = ~Key(0) >> 8 * (sizeof(Key) - sizeof x);
  return detail::ascending_key(Element(), x) ^ (descending ? kUsed : 0);
}

}  // namespace isobit::math
