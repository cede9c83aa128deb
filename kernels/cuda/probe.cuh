// The tuner's tools: filling a buffer with random values, and a checksum of one.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

ISOBIT_INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  x = (x ^ x >> 32) * 0xd6e8feb86659fd93ULL;
  return x ^ x >> 32;
}

// Reads an element, or with `fills` makes it a random one.
template <class Element>
ISOBIT_INLINE double visit(void* buffer, i64 i, bool fills, u64 random) {
  auto& element = static_cast<typename Element::Stored*>(buffer)[i];
  constexpr bool is_code = is_same<Element, QInt8> || is_same<Element, QUInt8>;
  if (fills) element = Element::encode(Element::from(float(i32(random)) * (is_code ? 0x1p-24F : 0x1p-30F)));
  return Element::decode(element);
}

}  // namespace isobit

// Buffers: the elements, the total. Sizes: the type, the count, the seed.
// With no total, fills the buffer. Otherwise adds its checksum to the total; every NaN counts as the same.
// All types share one loop, which is not unrolled, since every cold build waits for this to compile.
extern "C" __global__ void isobit_tuner_probe(const isobit::Arguments<2, 3> arguments) {
  using namespace isobit;
  auto* total = static_cast<u64*>(arguments.buffers[1]);
  u64 sum = 0;
#pragma unroll 1
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < arguments.sizes[1]; i += i64(gridDim.x) * blockDim.x) {
    const u64 random = scramble(i + (arguments.sizes[2] << 40) + 1);
    double value = 0;
    int position = 0;
#define ISOBIT_TRY(Element) \
  if (position++ == arguments.sizes[0]) value = visit<Element>(arguments.buffers[0], i, total == nullptr, random);
    ISOBIT_ELEMENTS(ISOBIT_TRY)
    sum += scramble(random + (is_nan(value) ? 1 : to_bits(value)));
  }
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (total != nullptr && threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
