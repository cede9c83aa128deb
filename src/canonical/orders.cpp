// Decides how each sum of products is ordered. Only a filter's geometry enters, never the size of an input.
#include <algorithm>

#include "canonical/passes.hpp"

namespace isobit::canonical {
namespace {

using ir::Node;
using ir::Op;
using ir::TermOrder;

TermOrder term_order_for(const Node& conv, const Ints& filter, const ir::Numerics& numerics) {
  const ir::ConvGeometry geometry = ir::geometry_of(conv);
  // Thin groups, depthwise ones above all, would leave a tensor core's block nearly empty.
  if (geometry.groups != 1) return filter.back() < numerics.few_channels ? TermOrder::thin_groups : TermOrder::taps;
  if (filter.back() > numerics.few_channels) return TermOrder::taps;
  const auto is_all = [](const auto& values, std::int64_t wanted) {
    return std::ranges::all_of(values, [&](const auto& value) { return value == wanted; });
  };
  const bool cuts_patches = 2 * filter.size() - 2 <= ir::kHighestRank && is_all(geometry.dilations, 1) &&
                            std::equal(geometry.strides.begin(), geometry.strides.end(), filter.begin() + 1);
  if (cuts_patches && (numerics.patches_may_be_padded || is_all(geometry.padding, 0))) return TermOrder::patches;
  return filter[filter.size() - 2] > 1 && geometry.dilations.back() == 1 ? TermOrder::filter_rows : TermOrder::taps;
}

}  // namespace

TermOrder term_order_of(const Node& conv, const Shape& filter) {
  const TermOrder recorded = conv.as<ir::attr::Conv>().terms;
  return recorded != TermOrder::undecided ? recorded : term_order_for(conv, evaluate(filter, {}), ir::numerics_of(1));
}

ir::Graph record_orders(ir::Graph graph, const ir::Numerics& numerics) {
  for (Node& node : graph.nodes) {
    if (node.op == Op::attention || node.op == Op::paged_attention) {
      node.as<ir::attr::Attention>().order =
          attention_order_for(graph[node.inputs[0]].shape.back(), node.shape.back(), numerics);
    }
    if (node.op == Op::matmul || node.op == Op::conv) ir::sum_order_of(node) = numerics.products;
    if (node.op == Op::conv)
      node.as<ir::attr::Conv>().terms = term_order_for(node, evaluate(graph[node.inputs[1]].shape, {}), numerics);
  }
  return graph;
}

}  // namespace isobit::canonical
