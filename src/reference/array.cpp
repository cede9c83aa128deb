#include "reference/array.hpp"

#include <algorithm>

namespace isobit::reference {
namespace {

Ints row_major_strides(const Ints& shape) {
  Ints strides(shape.size(), 1);
  if (std::ranges::count(shape, 0) != 0) return strides;
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

void assign_from_axis(std::size_t axis, const Array& target, Cell* to, const Array& source, const Cell* from) {
  const std::int64_t count = target.shape[axis];
  const std::int64_t to_step = target.strides[axis];
  const std::int64_t from_step = source.strides[axis];
  if (axis + 1 == target.shape.size()) {
    for (std::int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  } else {
    for (std::int64_t i = 0; i < count; ++i)
      assign_from_axis(axis + 1, target, to + i * to_step, source, from + i * from_step);
  }
}

}  // namespace

Array Array::allocate(DType dtype, const Ints& shape) {
  const Tensor storage = Tensor::allocate(DType::i64, shape);
  return {dtype, shape, row_major_strides(shape), storage.as<Cell>(), storage.owner};
}

Array Array::filled(DType dtype, const Ints& shape, Cell value) {
  Array array = allocate(dtype, shape);
  std::fill_n(array.cells, array.elements(), value);
  return array;
}

std::int64_t Array::elements(std::size_t first, std::size_t last) const {
  std::int64_t count = 1;
  for (std::size_t axis = first; axis < last; ++axis) count *= shape[axis];
  return count;
}

Array to_array(const Tensor& tensor) {
  Array array = Array::allocate(tensor.dtype, tensor.shape);
  const std::int64_t count = array.elements();
  for (std::int64_t i = 0; i < count; ++i) {
    array.cells[i] = is_float(tensor.dtype) ? cell_of(real_at(tensor, i)) : integer_at(tensor, i);
  }
  return array;
}

Tensor to_tensor(const Array& array, DType dtype) {
  Tensor tensor = Tensor::allocate(dtype, array.shape);
  const Array source = dense(array);
  const std::int64_t count = source.elements();
  for (std::int64_t i = 0; i < count; ++i) {
    if (is_float(dtype)) {
      set_real(tensor, i, real_of(source.cells[i]));
    } else {
      set_integer(tensor, i, source.cells[i]);
    }
  }
  return tensor;
}

void assign(const Array& target, const Array& source) {
  if (target.shape.empty()) {
    *target.cells = *source.cells;
  } else if (target.elements() != 0) {
    assign_from_axis(0, target, target.cells, source, source.cells);
  }
}

Array dense(const Array& x) {
  if (x.strides == row_major_strides(x.shape)) return x;
  Array copy = Array::allocate(x.dtype, x.shape);
  assign(copy, x);
  return copy;
}

Array reshaped(const Array& x, const Ints& shape) {
  Array result = dense(x);
  result.shape = shape;
  result.strides = row_major_strides(shape);
  return result;
}

Array permuted(const Array& x, const Ints& order) {
  Array result = x;
  for (std::size_t axis = 0; axis < order.size(); ++axis) {
    result.shape[axis] = x.shape[order[axis]];
    result.strides[axis] = x.strides[order[axis]];
  }
  return result;
}

Array broadcast(const Array& x, const Ints& shape) {
  Array result = x;
  result.shape = shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (x.shape[axis] != shape[axis]) result.strides[axis] = 0;
  }
  return result;
}

Array sliced(Array x, std::size_t axis, std::int64_t start, std::int64_t count, std::int64_t step) {
  x.shape[axis] = count;
  if (x.elements() == 0) return x;
  x.cells += start * x.strides[axis];
  if (count > 1) x.strides[axis] *= step;
  return x;
}

bool advance(Ints& position, const Ints& shape) {
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (++position[axis] < shape[axis]) return true;
    position[axis] = 0;
  }
  return false;
}

}  // namespace isobit::reference
