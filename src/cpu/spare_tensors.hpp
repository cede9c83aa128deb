#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/tensor.hpp"

namespace isobit::cpu {

/// Lends out tensors, and keeps the last few large ones that come back. The C library would hand their pages to the
/// system, and each run would then fault them in again. Any thread may use it, and its tensors may outlive it.
class SpareTensors {
 public:
  [[nodiscard]] Tensor allocate(DType dtype, Ints shape) const;

 private:
  struct Shelf {
    /// Never waited for, since a fork may leave it locked.
    std::mutex lock;
    std::vector<Tensor> tensors;
  };

  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
};

}  // namespace isobit::cpu
