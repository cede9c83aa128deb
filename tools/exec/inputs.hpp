#pragma once

#include "flags.hpp"

namespace isobit::exec {

struct Input {
  Tensor tensor;
  /// Empty if it is random.
  std::string file;
};

/// On the host, in the order of `inputs`. Random floats lie in [-1, 1), and other random elements are 0 or 1.
std::vector<Input> make_inputs(std::span<const TensorInfo> inputs, std::span<const Profile> profiles,
                               const Flags& flags);

}  // namespace isobit::exec
