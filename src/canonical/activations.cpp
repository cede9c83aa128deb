// GELU and SiLU, however their products are bracketed.
#include <algorithm>
#include <numbers>

#include "canonical/match.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;

constexpr Id kNone = -1;

struct Product {
  double coefficient = 1;
  std::vector<Id> factors;
};

/// Opens up to `depth` levels of products, but never `leaf`.
void collect(const Builder& b, Id id, Id leaf, int depth, Product& product) {
  if (id != leaf && depth > 0) {
    if (const std::optional<Scaled> scaled = match_scaled(b, id)) {
      product.coefficient *= scaled->factor;
      return collect(b, scaled->x, leaf, depth - 1, product);
    }
    if (b[id].is(Fn::mul)) {
      for (const Id input : b[id].inputs) collect(b, input, leaf, depth - 1, product);
      return;
    }
  }
  product.factors.push_back(id);
}

Product factorise(const Builder& b, Id id, Id leaf, int depth) {
  Product product;
  collect(b, id, leaf, depth, product);
  std::ranges::sort(product.factors);
  return product;
}

/// x, if `id` is x + 0.044715 x³.
std::optional<Id> match_cubic(const Builder& b, Id id) {
  if (!b[id].is(Fn::add)) return std::nullopt;
  for (const int side : {0, 1}) {
    const Id x = b[id].inputs[side];
    const Product cube = factorise(b, b[id].inputs[1 - side], x, 3);
    if (cube.factors == std::vector{x, x, x} && is_close(cube.coefficient, 0.044715, b.dtype(x))) return x;
  }
  return std::nullopt;
}

struct Gate {
  Id x;
  Fn gelu;
};

/// 1 + erf(x / √2), or its approximation by tanh.
std::optional<Gate> match_gate(const Builder& b, Id id) {
  const auto sum = match_either(b, id, Fn::add, [&](Id one) { return is_number(b, one, 1); });
  if (!sum) return std::nullopt;
  const ir::Node& curve = b[sum->second];
  if (!curve.is(Fn::erf) && !curve.is(Fn::tanh)) return std::nullopt;
  const std::optional<Scaled> argument = match_scaled(b, curve.inputs[0]);
  if (!argument) return std::nullopt;
  if (curve.is(Fn::erf)) {
    if (is_close(argument->factor, 1 / std::numbers::sqrt2, curve.dtype)) return Gate{argument->x, Fn::gelu};
  } else if (is_close(argument->factor, std::numbers::sqrt2 * std::numbers::inv_sqrtpi, curve.dtype)) {
    if (const std::optional<Id> x = match_cubic(b, argument->x)) return Gate{*x, Fn::gelu_tanh};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Id> recognise_activation(Builder& b, Id id) {
  const ir::Node& node = b[id];
  if (!node.is(Fn::mul) && !node.is(Fn::div)) return std::nullopt;
  for (const int side : {0, 1}) {
    const ir::Node& gate = b[node.inputs[side]];
    if (node.is(Fn::mul) && gate.is(Fn::sigmoid) && gate.inputs[0] == node.inputs[1 - side]) {
      return b.map(Fn::silu, gate.inputs, node.dtype);
    }
  }
  for (const Id factor : factorise(b, id, kNone, 2).factors) {
    const std::optional<Gate> gate = match_gate(b, factor);
    if (!gate) continue;
    const Product product = factorise(b, id, gate->x, 2);
    if (product.coefficient == 0.5 && product.factors == std::vector{gate->x, factor})
      return b.map(gate->gelu, {gate->x}, node.dtype);
  }
  return std::nullopt;
}

}  // namespace isobit::canonical
