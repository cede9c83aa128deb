// The steps of canonicalisation. canonical.cpp gives their order.
#pragma once

#include <optional>

#include "canonical/calibration.hpp"
#include "canonical/canonical.hpp"
#include "ir/builder.hpp"

namespace isobit::canonical {

enum class Folding : std::uint8_t {
  /// Single numbers among the weights.
  scalars,
  /// All but the floats that may be functions of sizes: those that are computed from integers, bools or slices. The
  /// rules of precision then meet the same operations whether sizes are fixed or open.
  weights,
  /// All but a large map of a few small constants, which the maps that read it can compute as they go.
  compact,
  everything,
};

/// Replaces what depends on constants alone by its value, and a measured size by its value if that is constant.
/// Views stay views, so that no broadcast is spelt out.
ir::Graph fold_constants(ir::Graph graph, const Evaluator& evaluate, Folding folding = Folding::everything);

/// Only the replacing of computed constants, with no other node altered. Scheduling packs weights with it.
ir::Graph fold_in_place(ir::Graph graph, const Evaluator& evaluate, Folding folding = Folding::everything);

/// Replaces the symbols for which `value` returns an expression.
ir::Graph substitute_symbols(ir::Graph graph, const std::function<std::optional<Expr>(const Atom&)>& value);

/// Turns spelt-out GELU, SiLU, layer norm and attention into single operations, and removes batch norms.
ir::Graph recognise_patterns(ir::Graph graph, const Evaluator& evaluate);

/// Keeps in 8 or 4 bits what a model quantises and dequantises, and has products take their operands so.
ir::Graph recognise_quantised(ir::Graph graph, const Evaluator& evaluate);

/// Writes the order of its sum into each matmul, convolution and attention.
ir::Graph record_orders(ir::Graph graph, const ir::Numerics& numerics);

/// The recorded order of a convolution's terms. Files of numerics version 1 record none: it follows from that
/// version's values, and from the padding as far as the sizes are known by now.
ir::TermOrder term_order_of(const ir::Node& conv, const Shape& filter);

/// For heads of these sizes. If no kernel takes them as they are, its block of keys is ir::kUndecidedKeyBlock.
ir::AttentionOrder attention_order_for(const Expr& depth, const Expr& width, const ir::Numerics& numerics);
/// Adds an attention whose summation is set, in a form that scheduling takes. An undecided order follows `numerics`.
ir::Id add_attention(ir::Builder& b, ir::Node node, const ir::Numerics& numerics, bool keeps_float32_attention);

/// Gives each tensor its type, and makes a product with its bias one operation in float32. `peaks` and
/// `calibration` come together.
ir::Graph assign_precision(const ir::Graph& graph, Precision precision, const Peaks* peaks = nullptr,
                           const Calibration* calibration = nullptr);

/// Spells out softmax, layer norm and batch norm in primitives.
ir::Graph lower_normalisations(ir::Graph graph);
ir::Id lower_softmax(ir::Builder& b, ir::Id x, DType dtype);
ir::Id lower_batch_norm(ir::Builder& b, const ir::Node& node);

/// A batch norm is x * scale + shift. Both are vectors of the compute type.
struct ScaleShift {
  ir::Id scale, shift;
};
ScaleShift batch_norm_terms(ir::Builder& b, const ir::Node& node);

}  // namespace isobit::canonical
