// 128-bit hashes for checksums, cache keys and fingerprints. They are the same on every machine.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace isobit {

struct Hash {
  std::uint64_t high = 0, low = 0;

  auto operator<=>(const Hash&) const = default;
  [[nodiscard]] std::string hex() const;
};

Hash hash_bytes(const void* data, std::size_t size);
inline Hash hash_text(std::string_view text) { return hash_bytes(text.data(), text.size()); }

/// Scrambles `value` into `state`: a cheap hash of a few integers, and a seeded random generator.
constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  std::uint64_t x = (state ^ (state >> 29U)) * 0x9e3779b97f4a7c15ULL + value + 1;
  x = (x ^ (x >> 32U)) * 0xd6e8feb86659fd93ULL;
  x = (x ^ (x >> 32U)) * 0xd6e8feb86659fd93ULL;
  return x ^ (x >> 32U);
}

}  // namespace isobit
