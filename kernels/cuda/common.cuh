// What every kernel uses. The generated text defines Index, the integer type of positions, before including this.
#pragma once

#include "math/element.hpp"

#define ISOBIT_INLINE __device__ __forceinline__

namespace isobit {

using namespace math;

template <int kBuffers, int kSizes>
struct Arguments {
  void* buffers[kBuffers];
  i64 sizes[kSizes + 1];
};

ISOBIT_INLINE i32 quotient(i32 a, i32 b) { return i32(u32(a) / u32(b)); }
ISOBIT_INLINE i64 quotient(i64 a, i64 b) { return i64(u64(a) / u64(b)); }

ISOBIT_INLINE Index floor_quotient(Index a, Index b) {
  const Index sign = a < 0 ? -1 : 0;
  return quotient(a ^ sign, b) ^ sign;
}

ISOBIT_INLINE Index ceil_quotient(Index a, Index b) { return quotient(a + b - 1, b); }
ISOBIT_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
ISOBIT_INLINE Index larger(Index a, Index b) { return a < b ? b : a; }
ISOBIT_INLINE Index common(Index a, Index b) { return a == 1 ? b : a; }

// Until this returns, the kernel before may still be running: only constants may be read, and nothing written.
ISOBIT_INLINE void wait_for_previous_kernel() {
#if ISOBIT_OVERLAP_LAUNCHES
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks start their set-up while this one runs.
ISOBIT_INLINE void admit_next_kernel() {
#if ISOBIT_OVERLAP_LAUNCHES
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

ISOBIT_INLINE u8* dynamic_shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

ISOBIT_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T, int kCount>
struct Array {
  T items[kCount];
  ISOBIT_INLINE T& operator[](int i) { return items[i]; }
  ISOBIT_INLINE const T& operator[](int i) const { return items[i]; }
};

// Adjacent elements as they lie in memory, so that they move in accesses of up to 16 bytes.
template <class Element, int kCount>
struct Packed {
  using Stored = typename Element::Stored;
  using Value = typename Element::Value;
  static constexpr int kBytes = kCount * sizeof(Stored);
  // Pairs of 16-bit floats share a register, and one instruction rounds both.
  static constexpr bool kPaired = sizeof(Stored) == 2 && sizeof(Value) == 4 && kCount % 2 == 0;
  // So do four quantised numbers.
  static constexpr bool kInFours = sizeof(Stored) == 1 && sizeof(Value) == 4 && kCount % 4 == 0;

  template <bool kPairs, class Single>
  struct Choice {
    using Type = Single;
  };
  template <class Single>
  struct Choice<true, Single> {
    using Type = u32;
  };
  using Word = typename Choice<kPaired || kInFours, Stored>::Type;

  alignas(kBytes < 16 ? kBytes : 16) Word words[kBytes / sizeof(Word)];

  ISOBIT_INLINE Value operator[](int i) const {
    if constexpr (kPaired) {
      return Element::decode(u16(words[i / 2] >> (i % 2 * 16)));
    } else if constexpr (kInFours) {
      return Element::decode(words[i / 4], i % 4);
    } else {
      return Element::decode(words[i]);
    }
  }

  static ISOBIT_INLINE Packed load(const void* buffer, Index offset, bool inside) {
    Packed packed = {};
    if (inside) packed = *reinterpret_cast<const Packed*>(static_cast<const Stored*>(buffer) + offset);
    return packed;
  }

  static ISOBIT_INLINE void store(void* buffer, Index offset, bool inside, const Value* values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kCount; i += sizeof(Word) / sizeof(Stored)) {
      if constexpr (kPaired) {
        packed.words[i / 2] = Element::encode(values[i], values[i + 1]);
      } else if constexpr (kInFours) {
        packed.words[i / 4] = Element::encode(values[i], values[i + 1], values[i + 2], values[i + 3]);
      } else {
        packed.words[i] = Element::encode(values[i]);
      }
    }
    if (inside) *reinterpret_cast<Packed*>(static_cast<Stored*>(buffer) + offset) = packed;
  }
};

}  // namespace isobit
