// The pass that applies the patterns, and the folding of batch norm into weights.
#include "canonical/match.hpp"
#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

/// The convolution or matmul whose output channels are axis 1 of `id`.
std::optional<Id> product_with_channels_first(const Builder& b, Id id) {
  const Node& node = b[id];
  if (node.op == Op::matmul && node.rank() == 2) return id;
  if (node.op == Op::permute && b[node.inputs[0]].op == Op::conv &&
      node.as<ir::attr::Permute>().order[1] == node.rank() - 1)
    return node.inputs[0];
  return std::nullopt;
}

std::optional<Id> fold_batch_norm(Builder& b, const Node& norm, InputFree& input_free) {
  // Scaled weights could leave the range of float16. Those of a float32 model are checked when they are narrowed.
  if (norm.dtype == DType::f16) return std::nullopt;
  Id x = norm.inputs[0];
  const auto biased = match_either(b, x, Fn::add, [&](Id term) { return !input_free.contains(b, term); });
  if (biased) x = biased->first;
  const std::optional<Id> product = product_with_channels_first(b, x);
  if (!product || !input_free.contains(b, b[*product].inputs[1]) || b.dtype(x) != norm.dtype) return std::nullopt;
  for (std::size_t i = 1; i < norm.inputs.size(); ++i) {
    if (!input_free.contains(b, norm.inputs[i])) return std::nullopt;
  }

  const auto along = [&](Id vector, int axis) {
    Shape shape(norm.rank(), 1);
    shape[axis] = norm.shape[1];
    return b.reshape(vector, shape);
  };
  const ScaleShift terms = batch_norm_terms(b, norm);
  Node scaled = b[*product];
  b.continue_origin(scaled);
  const Id weights = scaled.inputs[1];
  scaled.inputs[1] = b.map(Fn::mul, {weights, along(terms.scale, scaled.op == Op::conv ? 0 : 1)}, b.dtype(weights));
  const Id sum = ir::replay_views(b, x, *product, b.add(std::move(scaled)));
  b.continue_origin(norm);
  Id shift = along(terms.shift, 1);
  if (biased) shift = b.map(Fn::fma, {biased->second, along(terms.scale, 1), shift}, DType::f32);
  return b.map(Fn::add, {sum, shift}, norm.dtype);
}

}  // namespace

ir::Graph recognise_patterns(ir::Graph graph, const Evaluator& evaluate) {
  InputFree input_free;
  Factors factors(evaluate);
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    if (node.op == Op::batch_norm) {
      const std::optional<Id> folded = fold_batch_norm(b, node, input_free);
      return folded ? *folded : lower_batch_norm(b, node);
    }
    if (compute_type(node.dtype) != DType::f32 || (node.op != Op::map && node.op != Op::matmul))
      return b.add(std::move(node));
    const Id id = b.add(std::move(node));
    if (const std::optional<Id> single = recognise_activation(b, id)) return *single;
    if (const std::optional<Id> single = recognise_layer_norm(b, id, input_free)) return *single;
    if (const std::optional<Id> single = recognise_softmax(b, id)) return *single;
    return recognise_attention(b, id, factors).value_or(id);
  });
}

}  // namespace isobit::canonical
