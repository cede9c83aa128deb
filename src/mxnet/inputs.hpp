// A symbol stores neither the ranks nor the types of its inputs. The first layers that read them tell.
#pragma once

#include <optional>

#include "mxnet/symbol.hpp"
#include "mxnet/weights.hpp"

namespace isobit::mxnet {

struct InputHint {
  /// -1 for a size that is open.
  std::optional<Ints> shape;
  std::optional<DType> dtype;
};

/// One for each node; only those of the variables that are no weights say anything. Every operator must be known.
std::vector<InputHint> infer_inputs(const Symbol& symbol, const Weights& weights);

}  // namespace isobit::mxnet
