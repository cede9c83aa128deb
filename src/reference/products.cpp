// Matrix products and convolutions in float64. Each sum is one ascending chain.
#include <algorithm>
#include <vector>

#include "reference/primitives.hpp"

namespace isobit::reference {
namespace {

constexpr std::int64_t kPanel = 16;
constexpr std::int64_t kRowsAtOnce = 48;

/// Dense rows times one panel of columns, of which the first `columns` count.
struct PanelProduct {
  const Cell* left;
  const double* panel;
  Cell* result;
  std::int64_t rows, columns, depth, result_stride;
};

/// Nothing is fused or reordered, so every width of vector gives the same bits.
template <int kLanes, int kRows>
[[gnu::always_inline]] inline void multiply_tiles(const PanelProduct& p) {
  // NOLINTNEXTLINE(modernize-use-using): g++ ignores the attribute on an alias that depends on a template parameter
  typedef double Vector __attribute__((vector_size(8 * kLanes), aligned(8)));
  constexpr int kVectors = kPanel / kLanes;
  for (std::int64_t first = 0; first < p.rows; first += kRows) {
    const Cell* rows[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = p.left + std::min(first + i, p.rows - 1) * p.depth;
    Vector sums[kRows][kVectors] = {};
    for (std::int64_t k = 0; k < p.depth; ++k) {
      const Vector* right = reinterpret_cast<const Vector*>(p.panel + k * kPanel);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) sums[i][j] += real_of(rows[i][k]) * right[j];
      }
    }
    double tile[kRows][kPanel];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) reinterpret_cast<Vector*>(tile[i])[j] = sums[i][j];
    }
    for (std::int64_t i = 0; i < std::min<std::int64_t>(kRows, p.rows - first); ++i)
      std::transform(tile[i], tile[i] + p.columns, p.result + (first + i) * p.result_stride, cell_of);
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void multiply_avx512(const PanelProduct& p) { multiply_tiles<8, 8>(p); }
[[gnu::target("avx2")]] void multiply_avx2(const PanelProduct& p) { multiply_tiles<4, 3>(p); }
#endif

void multiply_panel(const PanelProduct& p) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return multiply_avx512(p);
  if (__builtin_cpu_supports("avx2")) return multiply_avx2(p);
#endif
  multiply_tiles<2, 1>(p);
}

/// The right operand of a product, stored so that a tile of results reads it in sequence.
class Columns {
 public:
  Columns(const Cell* cells, std::int64_t depth, std::int64_t depth_stride, std::int64_t count, std::int64_t stride)
      : depth_(depth), count_(count), panels_(Tensor::allocate(DType::f64, {round_up(count, kPanel), depth})) {
    auto* next = panels_.as<double>();
    for (std::int64_t first = 0; first < count; first += kPanel) {
      for (std::int64_t k = 0; k < depth; ++k) {
        for (std::int64_t j = first; j < first + kPanel; ++j)
          *next++ = j < count ? real_of(cells[k * depth_stride + j * stride]) : 0;
      }
    }
  }

  /// Multiplies `rows` dense rows by the columns, into rows that lie `stride` apart.
  void multiply(const Cell* left, std::int64_t rows, Cell* result, std::int64_t stride) const {
    for (std::int64_t column = 0; column < count_; column += kPanel) {
      multiply_panel({left, panels_.as<double>() + column * depth_, result + column, rows,
                      std::min(kPanel, count_ - column), depth_, stride});
    }
  }

 private:
  std::int64_t depth_, count_;
  Tensor panels_;
};

constexpr std::int64_t kInPadding = -1;

/// Appends where each tap of one output position lies in x. `position` is the sample and the place in it.
void locate_taps(const Array& x, const Ints& position, const Ints& taps, const ir::ConvGeometry& geometry,
                 const Ints& padding, Ints& offsets) {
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
    offsets.push_back(inside ? offset : kInPadding);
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
  const std::int64_t depth = filter.elements(1, filter.shape.size());
  const std::int64_t channels = filter.shape.back();
  const std::int64_t width = shape.back() / geometry.groups;
  std::vector<Columns> filters;
  filters.reserve(geometry.groups);
  for (std::int64_t group = 0; group < geometry.groups; ++group)
    filters.emplace_back(weights.cells + group * width * depth, depth, 1, width, depth);

  std::vector<Cell> patches(std::min(kRowsAtOnce, count) * depth);
  Ints position(places.size());
  for (std::int64_t first = 0; first < count; first += kRowsAtOnce) {
    const std::int64_t rows = std::min(kRowsAtOnce, count - first);
    Ints offsets;
    for (std::int64_t row = 0; row < rows; ++row, advance(position, places))
      locate_taps(input, position, taps, geometry, padding, offsets);
    for (std::int64_t group = 0; group < geometry.groups; ++group) {
      Cell* next = patches.data();
      for (const std::int64_t offset : offsets) {
        for (std::int64_t c = group * channels; c < (group + 1) * channels; ++c)
          *next++ = offset == kInPadding ? cell_of(0) : input.cells[offset + c];
      }
      filters[group].multiply(patches.data(), rows, result.cells + first * shape.back() + group * width, shape.back());
    }
  }
  return result;
}

}  // namespace isobit::reference
