// Normalisations. Parameters may have another float type than x; the result has x's. Channels are axis 1.
#pragma once

#include "ops/value.hpp"

namespace isobit::ops {

/// What follows a normalisation: times `scale`, plus `shift`.
struct Affine {
  OptionalValue scale{}, shift{};
};

struct Moments {
  Value mean, variance;
};
/// In at least float32, with the reduced axes kept.
Moments moments(Value x, const Ints& axes);

/// The parameters are vectors along the channels.
Value batch_norm(Value x, Value scale, Value shift, const Moments& statistics, double epsilon);
Value instance_norm(Value x, const Affine& affine, double epsilon);
/// The parameters have one element per channel, or one per group.
Value group_norm(Value x, std::int64_t groups, const Affine& affine, double epsilon);

/// The parameters broadcast to x.
Value layer_norm(Value x, Ints axes, const Affine& affine, double epsilon);
Value rms_norm(Value x, const Ints& axes, const OptionalValue& scale, double epsilon);

/// (x - mean) / (deviation + epsilon)
Value standardise(Value x, const Ints& axes, double epsilon);
/// x over its p-norm, and 0 where that is 0.
Value normalise(Value x, std::int64_t axis, std::int64_t p);

struct LocalResponse {
  std::int64_t size;
  double alpha, beta, bias;
};
/// x / (bias + alpha * the mean of x² over `size` neighbouring channels)^beta
Value local_response_norm(Value x, const LocalResponse& response);

}  // namespace isobit::ops
