// Matrix products and convolutions in float64. Each sum is one ascending chain.
#include <algorithm>
#include <array>
#include <vector>

#include "reference/primitives.hpp"

namespace isobit::reference {
namespace {

using Pair = double __attribute__((vector_size(16)));

constexpr std::int64_t kTile = 4;
constexpr std::int64_t kRowsAtOnce = 64;

/// The right operand of a product, stored so that a tile of results reads it in sequence.
class Columns {
 public:
  Columns(const Cell* cells, std::int64_t depth, std::int64_t depth_stride, std::int64_t count, std::int64_t stride)
      : depth_(depth), count_(count), pairs_(round_up(count, kTile) / 2 * depth) {
    for (std::int64_t first = 0; first < count; first += kTile) {
      for (std::int64_t k = 0; k < depth; ++k) {
        for (std::int64_t j = 0; j < std::min(kTile, count - first); ++j) {
          pairs_[first / 2 * depth + 2 * k + j / 2][j % 2] = real_of(cells[k * depth_stride + (first + j) * stride]);
        }
      }
    }
  }

  /// Multiplies `rows` dense rows by the columns, into rows that lie `stride` apart.
  void multiply(const Cell* left, std::int64_t rows, Cell* result, std::int64_t stride) const {
    for (std::int64_t column = 0; column < count_; column += kTile) {
      for (std::int64_t row = 0; row < rows; row += kTile) {
        const std::int64_t height = std::min(kTile, rows - row);
        const std::array<Pair, 2 * kTile> sums = tile(left + row * depth_, height, pairs_.data() + column / 2 * depth_);
        for (std::int64_t i = 0; i < height; ++i) {
          for (std::int64_t j = 0; j < std::min(kTile, count_ - column); ++j) {
            result[(row + i) * stride + column + j] = cell_of(sums.at(2 * i + j / 2)[j % 2]);
          }
        }
      }
    }
  }

 private:
  /// Named sums stay in registers at every optimisation level.
  [[nodiscard]] std::array<Pair, 2 * kTile> tile(const Cell* left, std::int64_t height, const Pair* right) const {
    const auto row = [&](std::int64_t i) { return left + std::min(i, height - 1) * depth_; };
    const Cell *a = row(0), *b = row(1), *c = row(2), *d = row(3);
    Pair a0{}, a1{}, b0{}, b1{}, c0{}, c1{}, d0{}, d1{};
    for (std::int64_t k = 0; k < depth_; ++k) {
      const Pair low = right[2 * k], high = right[2 * k + 1];
      a0 += real_of(a[k]) * low, a1 += real_of(a[k]) * high;
      b0 += real_of(b[k]) * low, b1 += real_of(b[k]) * high;
      c0 += real_of(c[k]) * low, c1 += real_of(c[k]) * high;
      d0 += real_of(d[k]) * low, d1 += real_of(d[k]) * high;
    }
    return {a0, a1, b0, b1, c0, c1, d0, d1};
  }

  std::int64_t depth_, count_;
  std::vector<Pair> pairs_;
};

/// Writes the inputs that one output position reads, tap by tap. `position` is the sample and the place in it.
void copy_patch(const Array& x, const Ints& position, const Ints& taps, const ir::ConvGeometry& geometry,
                const Ints& padding, Cell* patch) {
  const std::int64_t channels = x.shape.back();
  Ints tap(taps.size());
  do {
    std::int64_t offset = position[0] * x.strides[0];
    bool inside = true;
    for (std::size_t axis = 0; inside && axis < taps.size(); ++axis) {
      const std::int64_t place =
          position[axis + 1] * geometry.strides[axis] + tap[axis] * geometry.dilations[axis] - padding[axis];
      inside = place >= 0 && place < x.shape[axis + 1];
      if (inside) offset += place * x.strides[axis + 1];
    }
    patch = inside ? std::copy_n(x.cells + offset, channels, patch) : std::fill_n(patch, channels, cell_of(0));
  } while (advance(tap, taps));
}

}  // namespace

Array matmul(const Array& a, const Array& b) {
  const std::size_t batch_axes = b.shape.size() - 2;
  const std::int64_t depth = a.shape.back();
  const std::int64_t width = b.shape.back();
  Ints shape = a.shape;
  shape.back() = width;
  Array result = Array::filled(a.dtype, shape, cell_of(0));
  if (result.elements() == 0 || depth == 0) return result;

  const Array left = dense(a);
  const std::int64_t rows = a.elements(batch_axes, a.shape.size() - 1);
  const Ints batches(b.shape.begin(), b.shape.end() - 2);
  Ints batch(batch_axes);
  std::int64_t done = 0;
  do {
    const Cell* matrix = b.cells;
    for (std::size_t axis = 0; axis < batch_axes; ++axis) matrix += batch[axis] * b.strides[axis];
    const Columns right(matrix, depth, b.strides[batch_axes], width, b.strides.back());
    for (std::int64_t row = done; row < done + rows; row += kRowsAtOnce) {
      right.multiply(left.cells + row * depth, std::min(kRowsAtOnce, done + rows - row), result.cells + row * width,
                     width);
    }
    done += rows;
  } while (advance(batch, batches));
  return result;
}

Array conv(const Array& x, const Array& filter, const ir::ConvGeometry& geometry, const Ints& padding,
           const Ints& shape) {
  Array result = Array::filled(x.dtype, shape, cell_of(0));
  if (result.elements() == 0 || filter.elements() == 0) return result;

  const Array input = dense(x);
  const Array weights = dense(filter);
  const Ints taps(filter.shape.begin() + 1, filter.shape.end() - 1);
  const Ints places(shape.begin(), shape.end() - 1);
  const std::int64_t count = result.elements(0, places.size());
  const std::int64_t depth = weights.strides[0];
  const std::int64_t channels = filter.shape.back();
  const std::int64_t width = shape.back() / geometry.groups;
  std::vector<Cell> patches(kRowsAtOnce * depth);
  for (std::int64_t group = 0; group < geometry.groups; ++group) {
    const Array source = sliced(input, places.size(), group * channels, channels);
    const Columns right(weights.cells + group * width * depth, depth, 1, width, depth);
    Ints position(places.size());
    for (std::int64_t first = 0; first < count; first += kRowsAtOnce) {
      const std::int64_t rows = std::min(kRowsAtOnce, count - first);
      for (std::int64_t row = 0; row < rows; ++row, advance(position, places)) {
        copy_patch(source, position, taps, geometry, padding, &patches[row * depth]);
      }
      right.multiply(patches.data(), rows, result.cells + first * shape.back() + group * width, shape.back());
    }
  }
  return result;
}

}  // namespace isobit::reference
