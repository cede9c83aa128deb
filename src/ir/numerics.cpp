#include "ir/numerics.hpp"

#include <array>

namespace isobit::ir {

const Numerics& numerics_of(int version) {
  // A released version never changes.
  static constexpr std::array<Numerics, kNumericsVersion> kVersions{{
      {},
      {.patches_may_be_padded = true},
  }};
  return kVersions.at(version - 1);
}

}  // namespace isobit::ir
