// The formulas of softmax, layer norm and batch norm. Everything inside them has the compute type.
#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

Id count_of(Builder& b, Id x, const Ints& axes, DType dtype) {
  Expr terms = 1;
  for (const std::int64_t axis : axes) terms = terms * b.shape(x)[axis];
  return b.cast(b.sizes({terms}, {}), dtype);
}

/// Each row along the last of the axes is centred on its own mean first, so that one pass over x finds everything.
Id lower_layer_norm(Builder& b, const Node& node) {
  const DType wide = compute_type(node.dtype);
  const auto& [axes, epsilon] = node.as<ir::attr::LayerNorm>();
  const Id x = node.inputs[0];
  const Ints row(axes.end() - (axes.empty() ? 0 : 1), axes.end());
  const Id length = count_of(b, x, row, wide);
  const Id row_sum = b.reduce(Fn::add, x, row, wide);
  const Id row_mean = b.map(Fn::div, {row_sum, length});
  Id centred = b.map(Fn::sub, {x, row_mean}, wide);
  Id squares = b.reduce(Fn::add, b.map(Fn::mul, {centred, centred}), row, wide);
  const Id count = count_of(b, x, axes, wide);
  if (axes.size() > 1) {
    const Ints others(axes.begin(), axes.end() - 1);
    const Id mean = b.map(Fn::div, {b.reduce(Fn::add, row_sum, others), count});
    const Id distance = b.map(Fn::sub, {row_mean, mean});
    squares = b.reduce(Fn::add, b.map(Fn::fma, {b.map(Fn::mul, {distance, length}), distance, squares}), others);
    centred = b.map(Fn::sub, {x, mean}, wide);
  }
  const Id variance = b.map(Fn::add, {b.map(Fn::div, {squares, count}), b.scalar(wide, epsilon)});
  const Id inverse = b.map(Fn::div, {b.scalar(wide, 1), b.map(Fn::sqrt, {variance})});
  if (node.inputs.size() == 1) return b.map(Fn::mul, {centred, inverse}, node.dtype);
  const Id normal = b.map(Fn::mul, {centred, inverse});
  if (node.inputs.size() == 2) return b.map(Fn::mul, {normal, node.inputs[1]}, node.dtype);
  return b.map(Fn::fma, {normal, node.inputs[1], node.inputs[2]}, node.dtype);
}

}  // namespace

Id lower_softmax(Builder& b, Id x, DType dtype) {
  const DType wide = compute_type(dtype);
  const Ints last{b.rank(x) - 1};
  const Id weights = b.map(Fn::exp, {b.map(Fn::sub, {x, b.reduce(Fn::max, x, last, wide)}, wide)});
  const Id inverse = b.map(Fn::div, {b.scalar(wide, 1), b.reduce(Fn::add, weights, last)});
  return b.map(Fn::mul, {weights, inverse}, dtype);
}

ScaleShift batch_norm_terms(Builder& b, const Node& node) {
  const auto parameter = [&](int position) { return b.cast(node.inputs[position], DType::f64); };
  const Id deviation =
      b.map(Fn::sqrt, {b.map(Fn::add, {parameter(4), b.scalar(DType::f64, node.as<ir::attr::BatchNorm>().epsilon)})});
  const Id scale = b.map(Fn::div, {parameter(1), deviation});
  const Id shift = b.map(Fn::sub, {parameter(2), b.map(Fn::mul, {parameter(3), scale})});
  const DType wide = compute_type(node.dtype);
  return {.scale = b.cast(scale, wide), .shift = b.cast(shift, wide)};
}

Id lower_batch_norm(Builder& b, const Node& node) {
  Shape channels(node.rank(), 1);
  channels[1] = node.shape[1];
  const ScaleShift terms = batch_norm_terms(b, node);
  return b.map(Fn::fma, {node.inputs[0], b.reshape(terms.scale, channels), b.reshape(terms.shift, channels)},
               node.dtype);
}

ir::Graph lower_normalisations(ir::Graph graph) {
  return ir::rewrite(std::move(graph), [](Builder& b, Node node, Id) {
    switch (node.op) {
      case Op::softmax: return lower_softmax(b, node.inputs[0], node.dtype);
      case Op::layer_norm: return lower_layer_norm(b, node);
      case Op::batch_norm: return lower_batch_norm(b, node);
      default: return b.add(std::move(node));
    }
  });
}

}  // namespace isobit::canonical
