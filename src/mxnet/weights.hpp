// NAME-0000.params: the weights of an MXNet checkpoint.
#pragma once

#include <map>
#include <string_view>

#include "base/tensor.hpp"

namespace isobit::mxnet {

/// An array whose elements are still in the file.
struct Weight {
  DType dtype;
  Ints shape;
  std::string_view bytes;

  [[nodiscard]] Tensor load() const;
};

/// By name, without the prefixes "arg:" and "aux:".
using Weights = std::map<std::string_view, Weight>;

/// The result points into `bytes`. Throws Error unless they are a list of named, dense arrays.
Weights parse_weights(std::string_view bytes);

/// The type with this number in mshadow's TypeFlag.
DType to_dtype(std::int64_t flag);

}  // namespace isobit::mxnet
