// Hopper's copy engine, and the barriers in shared memory on which its copies complete.
#pragma once

#include "cuda/common.cuh"

namespace isobit {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A barrier passes through phases; each ends when all its arrivals and all its announced bytes have come.
struct Barrier {
  u32 address;

  ISOBIT_INLINE void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  ISOBIT_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // One arrival from a converged warp. It has no branch, so the compiler still sees that the warp stays together.
  ISOBIT_INLINE void arrive_for_warp() const {
    asm volatile(
        "{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address)
        : "memory");
  }
  ISOBIT_INLINE void arrive_in_block(int rank) const {
    asm volatile(
        "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  ISOBIT_INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  ISOBIT_INLINE bool has_passed(u32 parity) const {
    u32 passed;
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(passed)
                 : "r"(address), "r"(parity)
                 : "memory");
    return passed != 0;
  }
  // Waits for the end of the phase with this parity.
  ISOBIT_INLINE void wait(u32 parity) const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

ISOBIT_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

ISOBIT_INLINE void synchronise_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// True in one lane of a converged warp. Unlike a test of the lane number, the compiler knows that it is just one.
ISOBIT_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

ISOBIT_INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts moving a multiple of 16 bytes into the second-level cache.
ISOBIT_INLINE void prefetch(const void* memory, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(memory), "r"(bytes) : "memory");
}

#define ISOBIT_BULK_COPY(rank, mode) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

ISOBIT_INLINE void load_box(u32 target, const TensorMap& map, Barrier barrier, int x, int y, int z) {
  asm volatile(ISOBIT_BULK_COPY("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(target), "l"(&map),
               "r"(barrier.address), "r"(x), "r"(y), "r"(z)
               : "memory");
}

// The same for what is read once, which the second-level cache then gives up first.
ISOBIT_INLINE void load_box_once(u32 target, const TensorMap& map, Barrier barrier, int x, int y, int z) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(ISOBIT_BULK_COPY("3d", "") ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(target),
               "l"(&map), "r"(barrier.address), "r"(x), "r"(y), "r"(z), "l"(policy)
               : "memory");
}

// Loads a box into each block of the cluster.
template <int kBlocks>
ISOBIT_INLINE void broadcast_box(u32 target, const TensorMap& map, Barrier barrier, int x, int y, int z) {
  asm volatile(ISOBIT_BULK_COPY("3d", "") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(target),
               "l"(&map), "r"(barrier.address), "r"(x), "r"(y), "r"(z), "h"(u16((1 << kBlocks) - 1))
               : "memory");
}

// Loads one tap of consecutive output pixels. `at` is the first one's corner in the input, and `tap` the distance
// from it, both outermost axis first.
template <int kRank>
ISOBIT_INLINE void load_pixels(u32 target, const TensorMap& map, Barrier barrier, int channel, int image,
                               const Index* at, const Index* tap) {
  if constexpr (kRank == 1) {
    asm volatile(ISOBIT_BULK_COPY("3d", ".im2col") " [%0], [%1, {%3, %4, %5}], [%2], {%6};" ::"r"(target), "l"(&map),
                 "r"(barrier.address), "r"(channel), "r"(int(at[0])), "r"(image), "h"(u16(tap[0]))
                 : "memory");
  } else if constexpr (kRank == 2) {
    asm volatile(ISOBIT_BULK_COPY("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(target),
                 "l"(&map), "r"(barrier.address), "r"(channel), "r"(int(at[1])), "r"(int(at[0])), "r"(image),
                 "h"(u16(tap[1])), "h"(u16(tap[0]))
                 : "memory");
  } else {
    asm volatile(
        ISOBIT_BULK_COPY("5d", ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(target),
        "l"(&map), "r"(barrier.address), "r"(channel), "r"(int(at[2])), "r"(int(at[1])), "r"(int(at[0])), "r"(image),
        "h"(u16(tap[2])), "h"(u16(tap[1])), "h"(u16(tap[0]))
        : "memory");
  }
}

#undef ISOBIT_BULK_COPY

}  // namespace isobit
