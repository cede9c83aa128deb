#include "ops/random.hpp"

#include "aten/operators.hpp"
#include "base/text.hpp"

namespace isobit::aten {
namespace {

/// The Python front end adds the argument `seeds`, which each call draws anew from PyTorch's generator.
ops::Generator generator_of(const Call& c) {
  if (!c.has("seeds")) fail("its numbers are those of eager PyTorch, unless require_full_compilation is set");
  return {cast(c.tensor("seeds"), DType::u64), ops::full(c.builder(), DType::u64, {}, 0)};
}

Shape shape_of(const Call& c) { return c.is_tensor(0) ? c.tensor().shape() : c.sizes(0); }

Value normal(const Call& c) {
  const ops::KeepFloat32 inside(c.builder());
  return cast(ops::normal(generator_of(c), shape_of(c), c.dtype()), c.dtype());
}

Value bernoulli(const Call& c) {
  const Value probabilities =
      c.has("p") ? ops::full(c.builder(), DType::f32, c.tensor().shape(), c.real("p")) : c.tensor();
  return cast(ops::bernoulli(generator_of(c), probabilities), c.dtype());
}

}  // namespace

void add_random(OperatorTable& table) {
  table.add("bernoulli bernoulli.p", bernoulli);
  table.add("rand rand_like", [](const Call& c) { return ops::uniform(generator_of(c), shape_of(c), c.dtype()); });
  table.add("randn randn_like", normal);
}

}  // namespace isobit::aten
