#include "engine/pile.hpp"

#include <algorithm>
#include <utility>

namespace isobit::engine {

bool Pile::append(const Tensor& slice, Stream stream) {
  if (count_ == 0) slice_shape_ = slice.shape;
  if (slice.shape != slice_shape_) return false;
  const auto bytes = static_cast<std::int64_t>(slice.bytes());
  const std::int64_t used = count_ * bytes;
  if (!blocks_[0]->holds(used + bytes)) {
    workspace_->reserve(*blocks_[1], used + std::max(bytes, used / 4), stream);
    backend_->copy(blocks_[1]->data(), blocks_[0]->data(), used, stream);
    std::swap(blocks_[0], blocks_[1]);
  }
  backend_->copy(blocks_[0]->data() + used, slice.data, bytes, stream);
  ++count_;
  return true;
}

void Pile::show_in(Tensor& tensor, const Shape& shape, Stream stream) {
  workspace_->reserve(*blocks_[0], 0, stream);
  tensor.data = blocks_[0]->data();
  tensor.shape.assign(shape.size(), count_);
  for (std::size_t axis = 1; axis < shape.size(); ++axis)
    tensor.shape[axis] = count_ != 0 ? slice_shape_[axis - 1] : shape[axis].constant().value_or(0);
}

}  // namespace isobit::engine
