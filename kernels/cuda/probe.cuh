// The tuner's tools: filling a buffer with random values, and a checksum of one.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

ISOBIT_INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  return x ^ x >> 32;
}

// With no total, fills the buffer. Otherwise adds its checksum to the total; every NaN counts as the same.
template <class Element>
ISOBIT_INLINE void probe(void* buffer, i64 count, u64 seed, u64* total) {
  auto* elements = static_cast<typename Element::Stored*>(buffer);
  constexpr bool is_code = is_same<Element, QInt8> || is_same<Element, QUInt8>;
  u64 sum = 0;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += i64(gridDim.x) * blockDim.x) {
    const u64 random = scramble(i + (seed << 40) + 1);
    if (total == nullptr) {
      elements[i] = Element::encode(Element::from(float(i32(random)) * (is_code ? 0x1p-24F : 0x1p-30F)));
    } else {
      const double value = Element::decode(elements[i]);
      sum += scramble(random + (is_nan(value) ? 1 : to_bits(value)));
    }
  }
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (total != nullptr && threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

}  // namespace isobit

// Buffers: the elements, the total. Sizes: the type, the count, the seed.
extern "C" __global__ void isobit_tuner_probe(const isobit::Arguments<2, 3> arguments) {
  using namespace isobit;
  int position = 0;
#define ISOBIT_TRY(Element)                                                      \
  if (position++ == arguments.sizes[0])                                          \
    probe<Element>(arguments.buffers[0], arguments.sizes[1], arguments.sizes[2], \
                   static_cast<u64*>(arguments.buffers[1]));
  ISOBIT_ELEMENTS(ISOBIT_TRY)
}
