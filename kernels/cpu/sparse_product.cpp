#include "cpu/sparse_product.hpp"

#include "cpu/vector.hpp"

// Each FMA loads a weight, which pays only where vectors of 256 bits reach the processor's peak.
#if defined(__AVX2__) && !defined(__AVX512F__)

namespace isobit::cpu {
namespace {

using math::u64;

constexpr i64 kColumns = SparseProduct::kColumns, kLongestSlice = SparseProduct::kLongestSlice;
constexpr i64 kStrip = SparseProduct::kStrip, kStrips = kColumns / kStrip;
constexpr i64 kVectors = kColumns / kLanes, kVectorsPerStrip = kStrip / kLanes;

ISOBIT_FN __m256i nonzero_lanes(Vector x) { return __m256i(x != 0); }

ISOBIT_FN u64 nonzeros_of_32(const float* x) {
  const auto pair = [x](i64 at) {
    return _mm256_packs_epi32(nonzero_lanes(load(x + at)), nonzero_lanes(load(x + at + kLanes)));
  };
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(pair(0), pair(16)), in_order);
  return static_cast<math::u32>(_mm256_movemask_epi8(bytes));
}

/// A bit for each of the channels that is not zero.
ISOBIT_FN u64 nonzeros(const void* row, i64 channel, i64 count) {
  if (row == nullptr) return 0;
  const float* x = static_cast<const float*>(row) + channel;
  if (count == kLongestSlice) return nonzeros_of_32(x) | nonzeros_of_32(x + 32) << 32U;
  u64 bits = count >= 32 ? nonzeros_of_32(x) : 0;
  for (i64 i = count / 32 * 32; i < count; i += kLanes)
    bits |= static_cast<u64>(_mm256_movemask_ps(Vector(nonzero_lanes(part_between(i, count).load(x + i))))) << i;
  return bits;
}

/// The memory need not exist.
template <int kLocality>
ISOBIT_FN void fetch(const void* memory, i64 floats) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(memory) + floats * sizeof(float)),
                     0, kLocality);
}

/// The terms from `term` on, which lie in one tap and one chain.
struct Slice {
  i64 term, tap, channel, length;
  bool starts_chain, ends_chain, is_in_first_chain;
};

[[gnu::noinline]] void add_slice(const SparseProduct& product, const Slice slice) {
  const ProductBlock block = product.block;
  const i64 width = block.b_stride;
  const float* weights[kStrips];
  i64 totals[kStrips];
  ISOBIT_UNROLL for (i64 strip = 0; strip < kStrips; ++strip) {
    const i64 panel = strip * kStrip / width, column = strip * kStrip % width;
    weights[strip] =
        static_cast<const float*>(block.b) + (panel * block.taps * block.channels + slice.term) * width + column;
    totals[strip] = panel * block.rows * width + column;
  }
  const void* const* table = block.a + slice.tap * block.rows;
  const i64 fetches_per_row = (kLongestSlice + block.rows - 1) / block.rows;
  i64 fetched = 0;
  float* chain = product.chains;
  u64 next = nonzeros(table[0], slice.channel, slice.length);
  for (i64 row = 0; row < block.rows; ++row, chain += kColumns) {
    u64 terms = next;
    // Found a row ahead, so that the loop's length is known early.
    if (row + 1 < block.rows) next = nonzeros(table[row + 1], slice.channel, slice.length);
    ISOBIT_UNROLL for (i64 i = 0; i < kLongestSlice; i += kStrip) fetch<3>(table[row + 3], slice.channel + i);
    for (i64 i = 0; i < fetches_per_row && fetched < kLongestSlice; ++i, ++fetched) {
      ISOBIT_UNROLL for (const float* strip : weights) fetch<2>(strip, (slice.length + fetched) * width);
    }
    if (terms == 0 && !slice.starts_chain && !slice.ends_chain) continue;

    Vector sums[kVectors];
    ISOBIT_UNROLL for (i64 v = 0; v < kVectors; ++v) sums[v] = slice.starts_chain ? Vector{} : load(chain + v * kLanes);
    for (; terms != 0; terms &= terms - 1) {
      const i64 term = static_cast<unsigned>(__builtin_ctzll(terms));
      const Vector x = splat((static_cast<const float*>(table[row]) + slice.channel)[term]);
      i64 offset = term * width;
      // Keeps g++ from computing each strip's address apart.
      asm("" : "+r"(offset));
      ISOBIT_UNROLL for (i64 v = 0; v < kVectors; ++v) {
        sums[v] =
            multiply_add(x, load(weights[v / kVectorsPerStrip] + offset + v % kVectorsPerStrip * kLanes), sums[v]);
      }
    }
    if (!slice.ends_chain) {
      ISOBIT_UNROLL for (i64 v = 0; v < kVectors; ++v) store(chain + v * kLanes, sums[v]);
      continue;
    }
    ISOBIT_UNROLL for (i64 v = 0; v < kVectors; ++v) {
      float* total = block.result + totals[v / kVectorsPerStrip] + row * width + v % kVectorsPerStrip * kLanes;
      store(total, (slice.is_in_first_chain ? Vector{} : load(total)) + sums[v]);
    }
  }
}

ISOBIT_FN i64 least(i64 a, i64 b) { return a < b ? a : b; }

}  // namespace

void multiply_sparse_avx2(const SparseProduct& product) {
  const i64 channels = product.block.channels, depth = product.block.taps * channels;
  for (i64 term = 0; term < depth;) {
    const i64 chain = term / product.chain_length * product.chain_length;
    const i64 chain_end = least(chain + product.chain_length, depth);
    const i64 length = least(kLongestSlice, least(chain_end - term, channels - term % channels));
    add_slice(product, {.term = term,
                        .tap = term / channels,
                        .channel = term % channels,
                        .length = length,
                        .starts_chain = term == chain,
                        .ends_chain = term + length == chain_end,
                        .is_in_first_chain = chain == 0});
    term += length;
  }
}

}  // namespace isobit::cpu

#endif
