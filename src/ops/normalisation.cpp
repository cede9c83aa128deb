#include "ops/normalisation.hpp"

#include "base/text.hpp"
#include "ops/layout.hpp"
#include "ops/reduction.hpp"

namespace isobit::ops {
namespace {

Value beside(Value x, Value parameter) {
  return compute_type(parameter.dtype()) == compute_type(x.dtype()) ? parameter
                                                                    : cast(parameter, compute_type(x.dtype()));
}

Affine reshaped(Affine affine, const Shape& shape) {
  if (affine.scale) affine.scale = reshape(*affine.scale, shape);
  if (affine.shift) affine.shift = reshape(*affine.shift, shape);
  return affine;
}

}  // namespace

Moments moments(Value x, const Ints& axes) {
  const KeepFloat32 inside(x.builder());
  const Value centre = mean(widen(x), axes);
  const Value centred = widen(x) - centre;
  return {centre, mean(centred * centred, axes)};
}

Value batch_norm(Value x, Value scale, Value shift, const Moments& statistics, double epsilon) {
  if (x.rank() == 1) return squeeze(batch_norm(unsqueeze(x, {1}), scale, shift, statistics, epsilon), {1});
  const auto vector = [&](Value parameter) { return reshape(beside(x, parameter), {-1}).id(); };
  return x.sibling(x.builder().batch_norm(x.id(), vector(scale), vector(shift), vector(statistics.mean),
                                          vector(statistics.variance), epsilon));
}

Value instance_norm(Value x, const Affine& affine, double epsilon) {
  x.expect_rank(2);
  return layer_norm(x, axis_range(2, x.rank()), reshaped(affine, joined({-1}, Shape(x.rank() - 2, 1))), epsilon);
}

Value group_norm(Value x, std::int64_t groups, const Affine& affine, double epsilon) {
  if (x.size(1).constant().value_or(0) % positive(groups, "the number of groups") != 0)
    fail("its {} groups do not divide the {} channels", groups, to_string(x.size(1)));
  const Value grouped = reshape_axes(x, 1, 2, {groups, -1});
  const Affine parameters = reshaped(affine, joined({groups, -1}, Shape(x.rank() - 2, 1)));
  return reshape(layer_norm(grouped, axis_range(2, grouped.rank()), parameters, epsilon), x.shape());
}

Value layer_norm(Value x, Ints axes, const Affine& affine, double epsilon) {
  for (std::int64_t& axis : axes) axis = x.axis(axis);
  std::optional<ir::Id> scale;
  std::optional<ir::Id> shift;
  if (affine.scale || affine.shift) scale = beside(x, affine.scale.value_or(full(x.builder(), x.dtype(), {}, 1))).id();
  if (affine.shift) shift = beside(x, *affine.shift).id();
  return x.sibling(x.builder().layer_norm(x.id(), std::move(axes), epsilon, scale, shift));
}

Value rms_norm(Value x, const Ints& axes, const OptionalValue& scale, double epsilon) {
  return rounded_once(x, [&](Value v) {
    const Value y = v / sqrt(mean(v * v, axes) + epsilon);
    return scale ? y * beside(v, *scale) : y;
  });
}

Value standardise(Value x, const Ints& axes, double epsilon) {
  return rounded_once(x, [&](Value v) {
    const Moments found = moments(v, axes);
    return (v - found.mean) / (sqrt(found.variance) + epsilon);
  });
}

Value normalise(Value x, std::int64_t axis, std::int64_t p) {
  return rounded_once(x, [&](Value v) {
    const Value length = norm(v, {axis}, p);
    return select(equal(length, 0), 0, v / length);
  });
}

Value local_response_norm(Value x, const LocalResponse& response) {
  const std::int64_t size = positive(response.size, "the number of neighbours");
  return rounded_once(x, [&](Value v) {
    const Value padded = pad_axis(v, 1, (size - 1) / 2, size / 2, 0);
    const Value neighbours = v.sibling(v.builder().window(padded.id(), 1, v.size(1), size, 1, 1));
    const Value energy = squeeze(sum(neighbours * neighbours, {2}), {2});
    return v / map(Fn::pow, {energy * (response.alpha / static_cast<double>(size)) + response.bias, response.beta});
  });
}

}  // namespace isobit::ops
