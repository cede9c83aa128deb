#include "base/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/text.hpp"

namespace isobit {

std::string Hash::hex() const { return format("{:016x}{:016x}", high, low); }

Hash hash_bytes(const void* data, std::size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(size == 0 ? "" : data, size);
  return {.high = hash.high64, .low = hash.low64};
}

}  // namespace isobit
