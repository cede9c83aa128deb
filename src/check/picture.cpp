#include "check/picture.hpp"

#include <algorithm>
#include <cmath>

namespace isobit::check {

Ints index_of(std::int64_t position, const Ints& shape) {
  Ints index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

Picture draw(std::string tensor, const Ints& shape, std::span<const float> errors) {
  constexpr std::int64_t kMostRows = 48, kMostColumns = 112;
  Picture picture{.tensor = std::move(tensor), .shape = shape};
  const std::int64_t count = std::ssize(errors);
  if (count == 0) return picture;

  // The squarest way to fold the axes in two.
  std::int64_t height = 1;
  for (std::int64_t axis = 0, rows = 1; axis + 1 < std::ssize(shape); ++axis) {
    rows *= shape[axis];
    if (std::min(rows, count / rows) < std::min(height, count / height)) break;
    height = rows;
    picture.split = axis + 1;
  }
  const std::int64_t width = count / height;
  const std::int64_t rows = std::min(height, kMostRows), columns = std::min(width, kMostColumns);
  picture.map.assign(rows, std::vector<float>(columns));
  for (std::int64_t i = 0; i < count; ++i) {
    float& block = picture.map[i / width * rows / height][i % width * columns / width];
    block = std::max(block, errors[i]);
    constexpr int kLast = Picture::kLeastOctave + Picture::kOctaves - 1;
    ++picture.histogram.at(std::clamp(std::ilogb(errors[i]), Picture::kLeastOctave, kLast) - Picture::kLeastOctave);
  }
  picture.worst_index = index_of(std::ranges::max_element(errors) - errors.begin(), shape);
  return picture;
}

}  // namespace isobit::check
