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

  // Leaves in `items` the first `wanted` of fetch(0) to fetch(length - 1), unsorted, and returns how many there are.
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
        bar = keep_first<kThreads>(kCapacity, wanted);
      }
    }
    const int found = count;
    if (found > wanted) keep_first<kThreads>(found, wanted);
    return found < wanted ? found : wanted;
  }

  // Of what select() left.
  template <int kThreads>
  ISOBIT_INLINE void sort(int found) {
    const int span = power_of_two_from(found);
    for (int i = found + threadIdx.x; i < span; i += kThreads) items[i] = Ranked<Key>::none();
    sort_spans<kThreads>(items, span, span);
  }

 private:
  // Keeps the first `wanted` of `present` items, and returns a bar that only they precede. No two items are equal, so
  // bisection finds one, and in far fewer steps than a sort takes.
  template <int kThreads>
  ISOBIT_INLINE Ranked<Key> keep_first(int present, int wanted) {
    constexpr int kEach = kCapacity / kThreads;
    Ranked<Key> own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      own[i] = i * kThreads + threadIdx.x < present ? items[i * kThreads + threadIdx.x] : Ranked<Key>::none();
    Ranked<Key> bar = {0, 0};
    for (int bit = 8 * sizeof(Key) + 31, before = 0; bit >= 0 && before != wanted; --bit) {
      Ranked<Key> higher = bar;
      if (bit >= 32) higher.key |= Key(1) << (bit - 32);
      if (bit < 32) higher.position |= 1U << bit;
      before = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) before += __syncthreads_count(precedes(own[i], higher));
      if (before <= wanted) bar = higher;
    }
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (precedes(own[i], bar)) items[atomicAdd(&count, 1)] = own[i];
    }
    __syncthreads();
    return bar;
  }
};

}  // namespace isobit
