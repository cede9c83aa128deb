#include "reference/array.hpp"

#include <algorithm>
#include <numeric>

namespace isobit::reference {
namespace {

Ints row_major_strides(const Ints& shape) {
  Ints strides(shape.size(), 1);
  if (std::ranges::count(shape, 0) != 0) return strides;
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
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
  if (tensor.dtype == DType::f32) {
    std::transform(tensor.as<float>(), tensor.as<float>() + count, array.cells, [](float x) { return cell_of(x); });
    return array;
  }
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

void for_each_run(std::span<const Array> views,
                  const std::function<void(Cell* const*, const std::int64_t*, std::int64_t)>& visit) {
  const Ints& shape = views[0].shape;
  if (views[0].elements() == 0) return;
  Ints steps(views.size(), 1);
  std::int64_t count = 1;
  std::size_t outer = shape.size();
  for (; outer > 0; count *= shape[--outer]) {
    bool continues = true;
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (count == 1) steps[i] = views[i].strides[outer - 1];
      continues = continues && views[i].strides[outer - 1] == steps[i] * count;
    }
    if (!continues && shape[outer - 1] != 1) break;
  }
  const Ints runs(shape.begin(), shape.begin() + static_cast<std::ptrdiff_t>(outer));
  Ints position(outer);
  std::vector<Cell*> first(views.size());
  do {
    for (std::size_t i = 0; i < views.size(); ++i)
      first[i] = std::inner_product(position.begin(), position.end(), views[i].strides.begin(), views[i].cells);
    visit(first.data(), steps.data(), count);
  } while (advance(position, runs));
}

void assign(const Array& target, const Array& source) {
  for_each_run(Arrays{target, source}, [](Cell* const* first, const std::int64_t* steps, std::int64_t count) {
    Cell *to = first[0], *from = first[1];
    const std::int64_t to_step = steps[0], from_step = steps[1];
    for (std::int64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  });
}

Array dense(const Array& x) {
  Array result = x;
  result.strides = row_major_strides(x.shape);
  bool in_place = true;
  for (std::size_t axis = 0; axis < x.shape.size(); ++axis)
    in_place = in_place && (x.shape[axis] == 1 || x.strides[axis] == result.strides[axis]);
  if (in_place) return result;
  result = Array::allocate(x.dtype, x.shape);
  assign(result, x);
  return result;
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
