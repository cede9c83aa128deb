#include "engine/weights.hpp"

#include <cstring>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "schedule/narrow_weights.hpp"

namespace isobit::engine {
namespace {

using ir::Builder;
using ir::Id;
using ir::Node;
using ir::Op;

/// Smaller constants are not worth the graph that would bring them back.
constexpr std::size_t kLeastUnpackedBytes = 16 << 10;

/// Input `position` of `node`, as a view of `result`, which holds the node's value. Nothing if elements were lost.
std::optional<Id> undo(Builder& b, const ir::Graph& graph, const Node& node, std::size_t position, Id result) {
  const Shape& shape = graph[node.inputs[position]].shape;
  const Ints steps(shape.size(), 1);
  switch (node.op) {
    case Op::copy: return result;
    case Op::map:
      if (!node.is(ir::Fn::cast) || !is_half(node.dtype) || !schedule::fits_exactly(graph, node.inputs[0], node.dtype))
        return std::nullopt;
      return b.cast(result, DType::f32);
    case Op::reshape: return b.reshape(result, shape);
    case Op::permute: return b.permute(result, ir::inverse_order(node.as<ir::attr::Permute>().order));
    case Op::pad:
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        const Expr& before = node.exprs[axis];
        if (!before.is_nonnegative() || !(node.shape[axis] - before - shape[axis]).is_nonnegative())
          return std::nullopt;
      }
      return position == 0 ? std::optional(b.slice(result, node.exprs, shape, steps)) : std::nullopt;
    case Op::concat: {
      const std::int64_t axis = node.as<ir::attr::Concat>().axis;
      Shape starts(shape.size(), 0);
      for (const Id earlier : std::span(node.inputs).first(position))
        starts[axis] = starts[axis] + graph[earlier].shape[axis];
      return b.slice(result, starts, shape, steps);
    }
    default: return std::nullopt;
  }
}

}  // namespace

void Weights::take_from(ir::Graph& graph) {
  for (Node& node : graph.nodes) {
    if (node.op != Op::constant || node.data.bytes() < kLeastUnpackedBytes) continue;
    held_[node.data_hash] = node.data;
    node.data = {.dtype = node.dtype, .shape = node.data.shape};
  }
}

void Weights::learn(const ir::Graph& packing, std::span<const std::optional<Tensor>> values) {
  Builder b;
  // By node: its value as a view of a packed constant.
  std::vector<std::optional<Id>> views(packing.nodes.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::optional<Tensor>& value = values[i];
    if (!value) continue;
    // The position stands in for the hash, by which the builder tells constants apart.
    views[packing.outputs[i].id] = b.add({.op = Op::constant,
                                          .dtype = value->dtype,
                                          .shape = to_shape(value->shape),
                                          .data = *value,
                                          .data_hash = {.low = i}});
  }
  for (Id id = packing.size() - 1; id >= 0; --id) {
    const Node& node = packing[id];
    const std::optional<Id> view = views[id];
    if (!view) continue;
    if (node.op == Op::constant && held_.erase(node.data_hash) != 0) unpacking_[node.data_hash] = b.extract({*view});
    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      std::optional<Id>& input = views[node.inputs[position]];
      if (!input) input = undo(b, packing, node, position, *view);
    }
  }
}

void Weights::own() {
  for (auto& [hash, tensor] : held_) {
    if (tensor.owner) continue;
    const void* borrowed = tensor.data;
    tensor = Tensor::allocate(tensor.dtype, tensor.shape);
    std::memcpy(tensor.data, borrowed, tensor.bytes());
  }
}

ir::Graph Weights::restore(ir::Graph graph, const canonical::Evaluator& evaluate) const {
  for (Node& node : graph.nodes) {
    if (node.op != Op::constant || node.data.data != nullptr) continue;
    const auto held = held_.find(node.data_hash);
    const Tensor elements = held != held_.end() ? held->second : evaluate(unpacking_.at(node.data_hash))[0];
    invariant(held != held_.end() || hash_bytes(elements.data, elements.bytes()) == node.data_hash,
              "unpacking changed a weight");
    // Constants with equal bytes may differ in type and shape.
    node.data.data = elements.data;
    node.data.owner = elements.owner;
  }
  return graph;
}

}  // namespace isobit::engine
