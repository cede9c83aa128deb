// A tensor's standardised errors, small enough to draw.
#pragma once

#include <array>
#include <span>
#include <string>

#include "base/tensor.hpp"

namespace isobit::check {

struct Picture {
  /// Each bin is an octave. The first also takes what is below 2^kLeastOctave, and the last what is above.
  static constexpr int kLeastOctave = -5;
  static constexpr std::size_t kOctaves = 20;

  std::string tensor{};
  Ints shape{};
  /// The axes before this one run down the map, and the others across.
  std::int64_t split = 0;
  /// The largest error in each block of elements, by rows.
  std::vector<std::vector<float>> map{};
  std::array<std::int64_t, kOctaves> histogram{};
  Ints worst_index{};
};

Picture draw(std::string tensor, const Ints& shape, std::span<const float> errors);

/// The index of an element, from its position in row-major order.
Ints index_of(std::int64_t position, const Ints& shape);

}  // namespace isobit::check
