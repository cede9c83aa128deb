#include "schedule/narrow_weights.hpp"

#include <algorithm>
#include <cmath>

#include "ir/builder.hpp"
#include "math/half.hpp"

namespace isobit::schedule {

template <class Nodes>
bool fits_exactly(const Nodes& nodes, ir::Id id, DType half) {
  using ir::Op;
  const ir::Node& node = nodes[id];
  if (node.dtype != DType::f32) return false;
  if (ir::is_view(node.op) || node.op == Op::concat || node.op == Op::pad || node.op == Op::copy)
    return std::ranges::all_of(node.inputs, [&](ir::Id input) { return fits_exactly(nodes, input, half); });
  return node.op == Op::constant &&
         std::all_of(node.data.as<float>(), node.data.as<float>() + node.data.elements(), [half](float x) {
           return std::isfinite(x) && x == (half == DType::f16 ? math::round_to_f16(x) : math::round_to_bf16(x));
         });
}

template bool fits_exactly(const ir::Graph&, ir::Id, DType);
template bool fits_exactly(const ir::Builder&, ir::Id, DType);

}  // namespace isobit::schedule
