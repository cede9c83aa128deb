#include "ops/random.hpp"

#include <bit>

#include "onnx/operators.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

/// A `seed` attribute changes the node's stream. The run's seed still counts.
ops::Generator generator_of(const Call& c, std::optional<std::int64_t> seed) {
  ops::Generator generator = c.scope().generator();
  if (seed)
    generator.stream = ops::substream(generator.stream, Value(c.builder(), c.builder().integer(DType::i64, *seed)));
  return generator;
}

ops::Generator generator_of(const Call& c) {
  return generator_of(c, c.has("seed") ? std::optional(std::bit_cast<std::int64_t>(c.real("seed"))) : std::nullopt);
}

Value normal(const Call& c, const Shape& shape, DType dtype) {
  const ops::KeepFloat32 inside(c.builder());
  return cast(ops::normal(generator_of(c), shape, dtype) * c.real("scale", 1) + c.real("mean", 0), dtype);
}

Value uniform(const Call& c, const Shape& shape, DType dtype) {
  const double low = c.real("low", 0);
  return rounded_once(ops::uniform(generator_of(c), shape, dtype),
                      [&](Value x) { return x * (c.real("high", 1) - low) + low; });
}

using Distribution = Value (*)(const Call&, const Shape&, DType);

template <Distribution Draw>
Value of_shape(const Call& c) {
  return Draw(c, to_shape(c.integers("shape")), c.dtype("dtype", DType::f32));
}

template <Distribution Draw>
Value like_input(const Call& c) {
  return Draw(c, c.input().shape(), c.dtype("dtype", c.input().dtype()));
}

Value bernoulli(const Call& c) {
  return cast(ops::bernoulli(generator_of(c), c.input()), c.dtype("dtype", c.input().dtype()));
}

Value multinomial(const Call& c) {
  const std::int64_t count = ops::positive(c.integer("sample_size", 1), "sample_size");
  return cast(ops::multinomial(generator_of(c), c.input(), count), c.dtype("dtype", DType::i32));
}

Values dropout(const Call& c) {
  c.ignore({"seed", "ratio", "is_test"});
  const Value x = c.input();
  if (!c.has_input(2) || known_elements(reshape(c.input(2), {})) == Shape{0})
    return {x, ops::full(c.builder(), c.opset() < 10 ? x.dtype() : DType::boolean, x.shape(), 1)};
  const ops::KeepFloat32 inside(c.builder());
  const Value given = c.has_input(1) ? reshape(c.input(1), {}) : ops::full(c.builder(), DType::f32, {}, 0.5);
  const Value ratio = select(reshape(c.input(2), {}), cast(given, compute_type(x.dtype())), 0);
  const auto seed = c.has("seed") ? std::optional(c.integer("seed")) : std::nullopt;
  const Value kept = !ops::bernoulli(generator_of(c, seed), broadcast(ratio, x.shape()));
  return {rounded_once(x, [&](Value v) { return select(kept, v / (1 - ratio), 0); }), kept};
}

}  // namespace

bool is_random(const proto::Node& node) {
  return node.type.starts_with("Random") || node.type == "Bernoulli" || node.type == "Multinomial" ||
         (node.type == "Dropout" && node.inputs.size() > 2);
}

void add_random(OperatorTable& table) {
  table.add("Bernoulli", bernoulli);
  table.add("Dropout", dropout);
  table.add("Multinomial", multinomial, "Up to 2²⁴ classes.");
  table.add("RandomNormal", of_shape<normal>);
  table.add("RandomNormalLike", like_input<normal>);
  table.add("RandomUniform", of_shape<uniform>);
  table.add("RandomUniformLike", like_input<uniform>);
}

}  // namespace isobit::onnx
