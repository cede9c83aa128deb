#pragma once

#include "base/errors.hpp"

namespace isobit::ops {

/// A checked index is out of range whatever the inputs. The model is well formed, so the remedy is not the usual one.
class IndexOutOfRange : public Rejection {
 public:
  using Rejection::Rejection;
};

}  // namespace isobit::ops
