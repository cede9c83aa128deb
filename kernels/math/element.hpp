// The element types. Each names how it lies in memory (Stored) and the type in which it is computed (Value).
// from(x) is the cast to that type: its result is a Value that the type can hold.
#pragma once

#include "math/integer.hpp"
#include "math/quantised.hpp"
#include "math/saturate.hpp"

namespace isobit::math {

struct F32 {
  using Stored = float;
  using Value = float;
  ISOBIT_FN Value decode(Stored x) { return x; }
  ISOBIT_FN Stored encode(Value x) { return x; }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return float(x);
  }
};

struct F64 {
  using Stored = double;
  using Value = double;
  ISOBIT_FN Value decode(Stored x) { return x; }
  ISOBIT_FN Stored encode(Value x) { return x; }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return double(x);
  }
};

// encode() of a 16-bit float rounds, so it also takes a value that from() has not seen.
struct F16 {
  using Stored = u16;
  using Value = float;
  ISOBIT_FN Value decode(Stored x) { return f16_to_float(x); }
  ISOBIT_FN Stored encode(Value x) { return float_to_f16(x); }
  ISOBIT_FN u32 encode(Value low, Value high) { return pack_f16(low, high); }
  ISOBIT_FN Value from(float x) { return round_to_f16(x); }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return round_to_f16(to_float_odd(x));
  }
};

struct BF16 {
  using Stored = u16;
  using Value = float;
  ISOBIT_FN Value decode(Stored x) { return bf16_to_float(x); }
  ISOBIT_FN Stored encode(Value x) { return float_to_bf16(x); }
  ISOBIT_FN u32 encode(Value low, Value high) { return pack_bf16(low, high); }
  ISOBIT_FN Value from(float x) { return round_to_bf16(x); }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return round_to_bf16(to_float_odd(x));
  }
};

template <class StoredType, class ValueType = i64>
struct Integer {
  using Stored = StoredType;
  using Value = ValueType;
  ISOBIT_FN Value decode(Stored x) { return Value(x); }
  ISOBIT_FN Stored encode(Value x) { return Stored(x); }
  ISOBIT_FN Value from(i64 x) { return Value(Stored(x)); }
  ISOBIT_FN Value from(u64 x) { return Value(Stored(x)); }
  ISOBIT_FN Value from(float x) { return from(double(x)); }
  ISOBIT_FN Value from(double x) {
    constexpr int bits = 8 * sizeof(Stored);
    return Stored(-1) < Stored(1) ? Value(to_signed(x, bits)) : Value(to_unsigned(x, bits));
  }
};

using I8 = Integer<i8>;
using I16 = Integer<i16>;
using I32 = Integer<i32>;
using I64 = Integer<i64>;
using U8 = Integer<u8>;
using U16 = Integer<u16>;
using U32 = Integer<u32>;
using U64 = Integer<u64, u64>;

struct Bool {
  using Stored = u8;
  using Value = i64;
  ISOBIT_FN Value decode(Stored x) { return x != 0 ? 1 : 0; }
  ISOBIT_FN Stored encode(Value x) { return Stored(x); }
  template <class T>
  ISOBIT_FN Value from(T x) {
    return x != 0 ? 1 : 0;
  }
};

// In the order of isobit::DType, and then of the quantised types.
#define ISOBIT_ELEMENTS(X) \
  X(F32)                   \
  X(F16) X(BF16) X(F64) X(I8) X(I16) X(I32) X(I64) X(U8) X(U16) X(U32) X(U64) X(Bool) X(QInt8) X(QUInt8) X(Float8)

template <class To, class From>
ISOBIT_FN typename To::Value reinterpret(typename From::Value x) {
  const typename From::Stored source = From::encode(x);
  typename To::Stored target = 0;
  for (unsigned i = 0; i < sizeof source && i < sizeof target; ++i) {
    reinterpret_cast<u8*>(&target)[i] = reinterpret_cast<const u8*>(&source)[i];
  }
  return To::decode(target);
}

}  // namespace isobit::math
