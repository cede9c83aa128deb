// Random numbers, as integer formulas of a seed and a position. docs/numerics.md defines their bits.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// What one random operator draws from.
struct Generator {
  /// A uint64 vector. The rows of a result, along its first axis, are divided evenly among its elements.
  Value seeds;
  /// A uint64 scalar that tells this operator from all others.
  Value stream;
};

/// The stream with this integer number among those that derive from `stream`.
Value substream(Value stream, const Operand& number);

/// Floats in [0, 1), and from the standard normal distribution. An element does not depend on the sizes in `shape`.
Value uniform(const Generator& generator, const Shape& shape, DType dtype);
/// The 16-bit floats get float32, for the caller to scale and then round.
Value normal(const Generator& generator, const Shape& shape, DType dtype);
/// True with each element's probability.
Value bernoulli(const Generator& generator, Value probabilities);
/// `count` int64 classes for each row of logits[rows, classes], with replacement.
Value multinomial(const Generator& generator, Value logits, const Expr& count);

}  // namespace isobit::ops
