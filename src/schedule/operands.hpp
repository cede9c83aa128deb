// Brings the operands of the operations that read memory in their own way into a form that back ends accept.
#pragma once

#include "schedule/indexing.hpp"
#include "schedule/plan.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {

/// Inserts the copies and the packing that back ends need. Afterwards every matmul and attention has exactly one
/// batch axis, and strided_operand() succeeds for each of their operands but the packed one.
ir::Graph prepare_operands(ir::Graph graph, const Traits& traits);

/// Whether a convolution becomes a Contraction that is `depthwise`. Each group has as many filters as channels, and
/// several groups fill a vector.
bool is_depthwise_product(const ir::Node& conv, const Shape& filter, const Traits& traits);

/// Whether a reduction or any other convolution has so few terms that a scalar program spells them out.
template <class Nodes>
bool is_unrolled(const Nodes& nodes, const ir::Node& node);

/// Operand `id` as strides, the last of them the channel's; nothing if it has no such form. For a convolution's
/// input, `groups` divides the channels. Otherwise it is 0, and the first axis is the batch.
template <class Nodes>
std::optional<Operand> strided_operand(const Nodes& nodes, Layouts<Nodes>& layouts, ir::Id id, std::int64_t groups);

/// The strides of the first `count` axes of `id`, if it has any.
template <class Nodes>
std::optional<Shape> leading_strides(const Nodes& nodes, Layouts<Nodes>& layouts, ir::Id id, std::size_t count);

/// The stride of an index in `offset`, if that is the same everywhere.
std::optional<Expr> uniform_stride(const Expr& offset, int index);

}  // namespace isobit::schedule
