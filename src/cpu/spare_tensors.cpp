#include "cpu/spare_tensors.hpp"

#include <algorithm>

namespace isobit::cpu {
namespace {

constexpr std::size_t kSmallest = 4 << 20, kLargest = 128 << 20, kMostSpares = 4;

}  // namespace

Tensor SpareTensors::allocate(DType dtype, Ints shape) const {
  Tensor lent{.dtype = dtype, .shape = std::move(shape)};
  if (lent.bytes() < kSmallest || lent.bytes() > kLargest) return Tensor::allocate(dtype, std::move(lent.shape));
  Tensor memory;
  if (const std::unique_lock held(shelf_->lock, std::try_to_lock); held) {
    std::vector<Tensor>& spares = shelf_->tensors;
    if (const auto found = std::ranges::find(spares, lent.bytes(), &Tensor::bytes); found != spares.end()) {
      memory = std::move(*found);
      spares.erase(found);
    } else {
      spares.clear();  // the sizes have changed
    }
    spares.reserve(kMostSpares);
  }
  if (memory.data == nullptr) memory = Tensor::allocate(dtype, lent.shape);
  lent.data = memory.data;
  lent.owner.reset(lent.data, [weak = std::weak_ptr(shelf_), memory = std::move(memory)](void*) mutable {
    Tensor returned = std::move(memory);
    const std::shared_ptr<Shelf> shelf = weak.lock();
    if (!shelf) return;
    const std::unique_lock held(shelf->lock, std::try_to_lock);
    if (held && shelf->tensors.size() < shelf->tensors.capacity()) shelf->tensors.push_back(std::move(returned));
  });
  return lent;
}

}  // namespace isobit::cpu
