#pragma once

#include <span>
#include <string>
#include <vector>

#include "cuda/launch.hpp"

namespace isobit::cuda {

/// Runs a kernel's variants on random data, to learn their speed and to compare their bits.
class Tuner {
 public:
  struct Result {
    double microseconds;
    std::uint64_t checksum;
  };

  /// The source of the tuner's own kernel, whose compiled form the constructor takes.
  static std::string source();
  Tuner(const Device& device, const std::string& code);

  std::vector<Result> measure(const Task& task, std::span<const Variant> variants,
                              std::span<const std::string* const> code);

 private:
  /// Fills a slot, or with `total` adds its checksum to that.
  void probe(const Task& task, int slot, void* memory, void* total) const;

  const Device& device_;
  Owned probe_, stream_, arena_;
  std::int64_t arena_bytes_ = 0;
};

}  // namespace isobit::cuda
