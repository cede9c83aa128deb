#include "reference/primitives.hpp"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>
#include <utility>

#include "reference/scalar.hpp"

namespace isobit::reference {
namespace {

using ir::Fn;

Arrays all_dense(std::span<const Array> arrays) {
  Arrays result;
  for (const Array& array : arrays) result.push_back(dense(array));
  return result;
}

/// `views` are the result, which is dense, and the operands.
template <class Function>
void map_cells(const Arrays& views, Function function) {
  const std::size_t second = std::min<std::size_t>(2, views.size() - 1), third = views.size() - 1;
  for_each_run(views, [&](Cell* const* first, const std::int64_t* steps, std::int64_t count) {
    Cell *result = first[0], *a = first[1], *b = first[second], *c = first[third];
    const std::int64_t a_step = steps[1], b_step = steps[second], c_step = steps[third];
    for (std::int64_t i = 0; i < count; ++i) result[i] = function(a[i * a_step], b[i * b_step], c[i * c_step]);
  });
}

template <class Function>
void map_reals(const Arrays& views, Function function) {
  map_cells(views, [&](Cell a, Cell b, Cell) { return cell_of(function(real_of(a), real_of(b))); });
}

}  // namespace

Array map(Fn fn, const Arrays& operands, DType dtype) {
  Arrays views{Array::allocate(dtype, operands[0].shape)};
  for (const Array& operand : operands) views.push_back(broadcast(operand, views[0].shape));
  const DType type = operands.back().dtype;
  // The commonest functions do not pay for a dispatch on each element.
  switch (is_float(type) ? fn : Fn::cast) {
    case Fn::add: map_reals(views, std::plus()); break;
    case Fn::sub: map_reals(views, std::minus()); break;
    case Fn::mul: map_reals(views, std::multiplies()); break;
    case Fn::div: map_reals(views, std::divides()); break;
    case Fn::max: map_reals(views, [](double a, double b) { return -least(-a, -b); }); break;
    default: map_cells(views, [&](Cell a, Cell b, Cell c) { return evaluate(fn, type, dtype, a, b, c); });
  }
  return views[0];
}

Array pad(Array x, const Ints& before, const Ints& shape, Cell fill) {
  Array result = Array::filled(x.dtype, shape, fill);
  Array inside = result;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t first = std::max<std::int64_t>(before[axis], 0);
    const std::int64_t count = std::min(before[axis] + x.shape[axis], shape[axis]) - first;
    if (count <= 0) return result;
    inside = sliced(inside, axis, first, count);
    x = sliced(x, axis, first - before[axis], count);
  }
  assign(inside, x);
  return result;
}

Array concat(const Arrays& parts, std::size_t axis, const Ints& shape) {
  Array result = Array::allocate(parts[0].dtype, shape);
  std::int64_t start = 0;
  for (const Array& part : parts) {
    assign(sliced(result, axis, start, part.shape[axis]), part);
    start += part.shape[axis];
  }
  return result;
}

Array gather(const Array& data, std::span<const Array> indices, const Ints& shape) {
  Array result = Array::filled(data.dtype, shape, 0);
  if (data.elements() == 0) return result;
  const Array source = dense(data);
  const Arrays positions = all_dense(indices);
  const std::int64_t row = data.elements(indices.size(), data.shape.size());
  const std::int64_t count = indices[0].elements();
  for (std::int64_t s = 0; s < count; ++s) {
    std::int64_t offset = 0;
    for (std::size_t axis = 0; axis < indices.size(); ++axis) {
      const std::int64_t index = positions[axis].cells[s];
      const std::int64_t size = data.shape[axis];
      offset += std::clamp<std::int64_t>(index < 0 ? index + size : index, 0, size - 1) * source.strides[axis];
    }
    std::copy_n(source.cells + offset, row, result.cells + s * row);
  }
  return result;
}

Array scatter(const Array& data, const Array& updates, std::span<const Array> indices, Fn fn, bool round_each) {
  Array result = Array::allocate(data.dtype, data.shape);
  assign(result, data);
  const Array source = dense(updates);
  const Arrays positions = all_dense(indices);
  const std::int64_t row = data.elements(indices.size(), data.shape.size());
  const std::int64_t count = indices[0].elements();
  for (std::int64_t s = 0; s < count; ++s) {
    std::int64_t offset = 0;
    bool inside = true;
    for (std::size_t axis = 0; inside && axis < indices.size(); ++axis) {
      const std::int64_t index = positions[axis].cells[s];
      const std::int64_t size = data.shape[axis];
      inside = index >= -size && index < size;
      if (inside) offset += (index < 0 ? index + size : index) * result.strides[axis];
    }
    for (std::int64_t i = 0; inside && i < row; ++i) {
      Cell& target = result.cells[offset + i];
      const Cell update = source.cells[s * row + i];
      target = fn == Fn::cast ? update : evaluate(fn, data.dtype, data.dtype, target, update);
      if (round_each && is_float(data.dtype)) target = cell_of(rounded(real_of(target), data.dtype));
    }
  }
  return result;
}

Array reduce(Fn fn, const Array& x, const Ints& axes, DType dtype) {
  Ints shape = x.shape;
  Ints order;
  std::int64_t length = 1;
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (std::ranges::count(axes, axis) == 0) order.push_back(axis);
  }
  for (const std::int64_t axis : axes) {
    order.push_back(axis);
    length *= std::exchange(shape[axis], 1);
  }
  const Array rows = dense(permuted(x, order));
  Array result = Array::allocate(dtype, shape);
  const std::int64_t count = result.elements();
  for (std::int64_t row = 0; row < count; ++row) {
    Cell total = identity(fn, x.dtype);
    for (std::int64_t i = 0; i < length; ++i) total = evaluate(fn, x.dtype, dtype, total, rows.cells[row * length + i]);
    result.cells[row] = total;
  }
  return result;
}

Array scan(Fn fn, const Array& x) {
  const Array rows = dense(x);
  Array result = Array::allocate(x.dtype, x.shape);
  const std::int64_t count = x.elements();
  for (std::int64_t i = 0; i < count; ++i) {
    const Cell before = i % x.shape.back() == 0 ? identity(fn, x.dtype) : result.cells[i - 1];
    result.cells[i] = evaluate(fn, x.dtype, x.dtype, before, rows.cells[i]);
  }
  return result;
}

Array sort(const Array& x, bool descending) {
  const Array rows = dense(x);
  Array result = Array::allocate(DType::i64, x.shape);
  const auto is_less = [&](Cell a, Cell b) {
    if (is_float(x.dtype) && std::isnan(real_of(b))) return !std::isnan(real_of(a));
    return evaluate(Fn::less, x.dtype, DType::boolean, a, b) != 0;
  };
  const std::int64_t length = x.shape.back();
  for (std::int64_t start = 0; start < x.elements(); start += length) {
    const Cell* keys = rows.cells + start;
    Cell* order = result.cells + start;
    std::iota(order, order + length, 0);
    std::stable_sort(order, order + length, [&](Cell i, Cell j) {
      return descending ? is_less(keys[j], keys[i]) : is_less(keys[i], keys[j]);
    });
  }
  return result;
}

Array fft(const Array& x, bool inverse) {
  const Array rows = dense(x);
  Ints shape = x.shape;
  const std::int64_t length = shape.back(), parts = std::exchange(shape[shape.size() - 2], 2);
  Array result = Array::allocate(x.dtype, shape);
  std::vector<std::complex<double>> roots(length);
  const double step = (inverse ? 2 : -2) * std::numbers::pi / static_cast<double>(length);
  for (std::int64_t i = 0; i < length; ++i) roots[i] = std::polar(1.0, step * static_cast<double>(i));
  for (std::int64_t row = 0; row * parts * length < x.elements(); ++row) {
    const Cell* terms = rows.cells + row * parts * length;
    for (std::int64_t frequency = 0; frequency < length; ++frequency) {
      std::complex<double> sum;
      for (std::int64_t i = 0, phase = 0; i < length; ++i, phase = (phase + frequency) % length)
        sum += roots[phase] * std::complex(real_of(terms[i]), parts == 2 ? real_of(terms[length + i]) : 0);
      result.cells[2 * row * length + frequency] = cell_of(sum.real());
      result.cells[(2 * row + 1) * length + frequency] = cell_of(sum.imag());
    }
  }
  return result;
}

}  // namespace isobit::reference
