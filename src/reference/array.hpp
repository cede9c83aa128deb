// The interpreter's tensors: strided views of 64-bit cells.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "base/tensor.hpp"

namespace isobit::reference {

/// The bits of a float64 for every float type, and of a 64-bit integer for the others.
using Cell = std::int64_t;

inline double real_of(Cell cell) { return std::bit_cast<double>(cell); }
inline Cell cell_of(double real) { return std::bit_cast<Cell>(real); }

struct Array {
  DType dtype = DType::f32;
  Ints shape{}, strides{};
  Cell* cells = nullptr;  // at the first element
  std::shared_ptr<void> owner{};

  /// Uninitialised and row-major.
  static Array allocate(DType dtype, const Ints& shape);
  static Array filled(DType dtype, const Ints& shape, Cell value);

  [[nodiscard]] std::int64_t elements() const { return elements(0, shape.size()); }
  /// The product of the sizes of the axes in [first, last).
  [[nodiscard]] std::int64_t elements(std::size_t first, std::size_t last) const;
};

using Arrays = std::vector<Array>;

Array to_array(const Tensor& tensor);
Tensor to_tensor(const Array& array, DType dtype);

/// Copies between views of one shape.
void assign(const Array& target, const Array& source);
/// A row-major array with the same elements: `x` itself if it is one.
Array dense(const Array& x);
Array reshaped(const Array& x, const Ints& shape);
Array permuted(const Array& x, const Ints& order);
Array broadcast(const Array& x, const Ints& shape);
/// The positions start, start + step, … along one axis.
Array sliced(Array x, std::size_t axis, std::int64_t start, std::int64_t count, std::int64_t step = 1);

/// Calls `visit(first, steps, count)` for runs of elements that cover views of one shape, in row-major order. `first`
/// and `steps` have an entry for each view.
void for_each_run(std::span<const Array> views,
                  const std::function<void(Cell* const* first, const std::int64_t* steps, std::int64_t count)>& visit);

/// Steps to the next position in row-major order. False after the last.
bool advance(Ints& position, const Ints& shape);

}  // namespace isobit::reference
