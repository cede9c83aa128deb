// The seeds of a context's runs, which a plan with random operators takes as its last input.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/text.hpp"
#include "engine/workspace.hpp"

namespace isobit::engine {

class Seeds {
 public:
  void assign(std::span<const std::uint64_t> seeds) {
    if (seeds.empty()) fail("there is no seed. Pass one, or one for each sample.");
    if (std::ranges::equal(seeds, values_)) return;
    values_.assign(seeds.begin(), seeds.end());
    is_uploaded_ = false;
  }

  /// Gives `tensor` their type and shape.
  void describe(Tensor& tensor) const {
    tensor.dtype = DType::u64;
    tensor.shape.assign(1, std::ssize(values_));
  }

  /// Points `tensor` at them, in memory that work on `stream` can read. Seeds that stay are not copied again.
  void place(Tensor& tensor, const schedule::Backend& backend, Stream stream) {
    if (!is_uploaded_) {
      block_.reserve(static_cast<std::int64_t>(tensor.bytes()), backend, stream, 0);
      backend.copy(block_.data(), values_.data(), tensor.bytes(), stream);
      backend.synchronize(stream);
      is_uploaded_ = true;
    }
    tensor.data = block_.data();
    tensor.memory = backend.memory();
    tensor.owner = block_.owner();
  }

  void release() {
    block_.release();
    is_uploaded_ = false;
  }

 private:
  std::vector<std::uint64_t> values_{0};
  Block block_;
  bool is_uploaded_ = false;
};

}  // namespace isobit::engine
