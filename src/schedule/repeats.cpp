#include "schedule/repeats.hpp"

#include <algorithm>
#include <cstring>

#include "canonical/passes.hpp"

namespace isobit::schedule {
namespace {

/// Below this size a repeat costs nothing, and a bias of zeros should stay like the other biases.
constexpr std::int64_t kLargestLeftAlone = 4096;

bool repeats_along(const Tensor& constant, std::size_t axis) {
  std::size_t slice = size_of(constant.dtype);
  for (const std::int64_t size : std::span(constant.shape).subspan(axis + 1)) slice *= size;
  const std::size_t run = slice * constant.shape[axis];
  for (std::size_t start = 0; start < constant.bytes(); start += run) {
    const char* first = constant.as<char>() + start;
    if (std::memcmp(first, first + slice, run - slice) != 0) return false;
  }
  return true;
}

/// The node's shape, with 1 for each axis along which it is a constant that repeats.
Shape distinct_part(const ir::Node& node) {
  Shape shape = node.shape;
  if (node.op != ir::Op::constant || node.data.elements() == 0) return shape;
  if (node.dtype != DType::boolean && node.data.elements() <= kLargestLeftAlone) return shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1 && repeats_along(node.data, axis)) shape[axis] = 1;
  }
  return shape;
}

}  // namespace

ir::Graph without_repeats(ir::Graph graph, const canonical::Evaluator& evaluate) {
  const auto repeats = [](const ir::Node& node) {
    return node.op == ir::Op::constant && distinct_part(node) != node.shape;
  };
  if (std::ranges::none_of(graph.nodes, repeats)) return graph;
  graph = ir::rewrite(std::move(graph), [&](ir::Builder& b, const ir::Node& node, ir::Id) {
    const ir::Id id = b.add(node);
    if (!repeats(node)) return id;
    const ir::Id part = b.slice(id, Shape(node.rank(), 0), distinct_part(node), Ints(node.rank(), 1));
    return b.broadcast(b.copy(part), node.shape);
  });
  return canonical::fold_constants(std::move(graph), evaluate, canonical::Folding::compact);
}

}  // namespace isobit::schedule
