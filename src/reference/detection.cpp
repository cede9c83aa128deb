// Suppression, and the pooling of regions.
#include <algorithm>
#include <array>
#include <cmath>

#include "reference/primitives.hpp"
#include "reference/scalar.hpp"

namespace isobit::reference {
namespace {

template <class T>
T intersection_over_union(const Cell* a, const Cell* b) {
  const auto at = [](const Cell* box, int i) { return static_cast<T>(real_of(box[i])); };
  const auto area = [&](const Cell* box) { return (at(box, 2) - at(box, 0)) * (at(box, 3) - at(box, 1)); };
  const auto side = [&](int i) { return std::min(at(a, i + 2), at(b, i + 2)) - std::max(at(a, i), at(b, i)); };
  const T shared = side(0) > 0 && side(1) > 0 ? side(0) * side(1) : 0;
  return shared / (area(a) + area(b) - shared);
}

/// The two elements of an axis between which a sample lies.
struct Sample {
  std::array<std::int64_t, 2> positions;
  std::array<double, 2> weights;
};

/// Those of a bin that are not too far outside, and how many it has in all.
struct Samples {
  std::vector<Sample> near;
  double count = 0;
};

Samples samples_of(const Cell* bins, std::int64_t bin, std::int64_t extent) {
  const double start = real_of(bins[0]), size = real_of(bins[1]), wanted = real_of(bins[2]);
  const auto last = static_cast<double>(extent - 1);
  Samples samples{.near = {}, .count = wanted >= 1 ? std::min(std::floor(wanted), 65536.0) : 0};
  for (int i = 0; i < samples.count && extent > 0; ++i) {
    const double position = start + (static_cast<double>(bin) + (i + 0.5) / samples.count) * size;
    if (std::isnan(position) || position < -1 || position > last + 1) continue;
    const double inside = std::clamp(position, 0.0, last), fraction = inside - std::floor(inside);
    const auto low = static_cast<std::int64_t>(inside);
    samples.near.push_back({{low, std::min(low + 1, extent - 1)}, {1 - fraction, fraction}});
  }
  return samples;
}

/// `plane` is the first element of one channel of an image of x.
double pooled(ir::Fn fn, const Array& x, const Cell* plane, const Samples& down, const Samples& across) {
  const double count = down.count * across.count;
  if (count == 0) return 0;
  const bool all_are_near = static_cast<double>(down.near.size() * across.near.size()) == count;
  double sum = 0, largest = all_are_near ? -HUGE_VAL : 0;
  for (const Sample& row : down.near) {
    for (const Sample& column : across.near) {
      for (int corner = 0; corner < 4; ++corner) {
        const Cell cell = plane[row.positions[corner / 2] * x.strides[1] + column.positions[corner % 2] * x.strides[2]];
        const double term = real_of(cell) * row.weights[corner / 2] * column.weights[corner % 2];
        sum += term;
        largest = -least(-largest, -term);
      }
    }
  }
  return fn == ir::Fn::max ? largest : sum / count;
}

}  // namespace

Array suppress(const Arrays& operands, const Ints& shape, bool round_each) {
  const Array boxes = dense(operands[0]), scores = dense(operands[1]), order = sort(scores, true);
  const std::int64_t count = boxes.shape[1], most = std::min(*operands[2].cells, shape[2]);
  const double overlap = real_of(*operands[3].cells), least_score = real_of(*operands[4].cells);
  Array result = Array::filled(DType::i64, shape, -1);
  for (std::int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    const Cell* corners = boxes.cells + row / shape[1] * count * 4;
    Cell* kept = result.cells + row * shape[2];
    for (std::int64_t rank = 0, found = 0; rank < count && found < most; ++rank) {
      const Cell box = order.cells[row * count + rank];
      const double score = real_of(scores.cells[row * count + box]);
      const auto suppresses = [&](Cell other) {
        const Cell *a = corners + box * 4, *b = corners + other * 4;
        return (round_each ? intersection_over_union<float>(a, b) : intersection_over_union<double>(a, b)) > overlap;
      };
      if (std::isnan(score) || score <= least_score || std::any_of(kept, kept + found, suppresses)) continue;
      kept[found++] = box;
    }
  }
  return result;
}

Array pool_bins(ir::Fn fn, const Arrays& operands, const Ints& shape) {
  const Array x = dense(operands[0]), images = dense(operands[1]), bins = dense(operands[2]);
  Array result = Array::filled(x.dtype, shape, 0);
  if (x.elements() == 0) return result;
  Cell* next = result.cells;
  for (std::int64_t region = 0; region < shape[0]; ++region) {
    const Cell index = images.cells[region];
    const Cell* image =
        x.cells + std::clamp<Cell>(index < 0 ? index + x.shape[0] : index, 0, x.shape[0] - 1) * x.strides[0];
    for (std::int64_t bin = 0; bin < shape[1] * shape[2]; ++bin) {
      const Samples down = samples_of(bins.cells + region * 6, bin / shape[2], x.shape[1]);
      const Samples across = samples_of(bins.cells + region * 6 + 3, bin % shape[2], x.shape[2]);
      for (std::int64_t channel = 0; channel < shape[3]; ++channel)
        *next++ = cell_of(pooled(fn, x, image + channel, down, across));
    }
  }
  return result;
}

}  // namespace isobit::reference
