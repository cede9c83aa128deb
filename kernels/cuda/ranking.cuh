// Sorting and selecting by one block, in shared memory. All its threads must make the same calls.
#pragma once

#include "cuda/common.cuh"
#include "math/ranking.hpp"

namespace isobit {

ISOBIT_INLINE int power_of_two_from(int count) { return count <= 1 ? 1 : 1 << (32 - __clz(count - 1)); }

template <class Problem>
ISOBIT_INLINE auto ranked_element(const Problem& problem, Index row, Index position) {
  using Element = typename Problem::Element;
  const auto* x = static_cast<const typename Element::Stored*>(problem.buffers[0]) + row * problem.length();
  return Ranked<KeyOf<Element>>{u32(position), sort_key<Element>(x[position], Problem::kDescending)};
}

// A bitonic sort of each `span` of the items, which is a power of 2 that divides `count`. It starts and ends with a
// barrier.
template <int kThreads, class Key>
ISOBIT_INLINE void sort_spans(Ranked<Key>* items, int count, int span) {
  __syncthreads();
  for (int size = 2; size <= span; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < count / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1));
        const int high = low ^ (2 * distance == size ? size - 1 : distance);
        const Ranked<Key> a = items[low], b = items[high];
        if (!precedes(b, a)) continue;
        items[low] = b;
        items[high] = a;
      }
      // A warp's 32 pairs lie within 64 items of its own, unless this step or the next reaches further.
      if (distance > 32 || (distance == 1 && (size > 32 || size == span))) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
}

template <class Key, int kCapacity>
struct Selection {
  Ranked<Key> items[kCapacity];
  int count;

  // Leaves in `items` the first `wanted` of fetch(0) to fetch(length - 1) in order, and returns how many there are.
  // `wanted` is from 1 to half the capacity. An item that is none() does not count.
  //
  // Items are collected until there is no room. The first `wanted` of them then stay, and set the bar for the rest.
  template <int kThreads, class Fetch>
  ISOBIT_INLINE int select(Index length, int wanted, const Fetch& fetch) {
    constexpr int kBatch = 32 / sizeof(Key);
    static_assert((kCapacity & (kCapacity - 1)) == 0);
    const Ranked<Key> none = Ranked<Key>::none();
    Ranked<Key> bar = none;
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for (Index first = 0; first < length; first += kBatch * kThreads) {
      Ranked<Key> held[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Fetching the last again, rather than branching, keeps all the loads in flight together.
        const Index at = first + i * kThreads + threadIdx.x;
        held[i] = fetch(smaller(at, length - 1));
        if (at >= length) held[i] = none;
      }
      while (true) {
        bool waits = false;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (waits || !precedes(held[i], bar)) continue;
          const int place = atomicAdd(&count, 1);
          waits = place >= kCapacity;
          if (waits) continue;
          items[place] = held[i];
          held[i] = none;
        }
        if (!__syncthreads_or(waits)) break;
        sort_spans<kThreads>(items, kCapacity, kCapacity);
        bar = items[wanted - 1];
        if (threadIdx.x == 0) count = wanted;
        __syncthreads();
      }
    }
    const int found = count, span = power_of_two_from(found);
    for (int i = found + threadIdx.x; i < span; i += kThreads) items[i] = none;
    sort_spans<kThreads>(items, span, span);
    return found < wanted ? found : wanted;
  }
};

}  // namespace isobit
