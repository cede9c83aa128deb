#include "check/numerics.hpp"

#include "ir/builder.hpp"

namespace isobit::check {

using ir::Fn;
using ir::Op;

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return kFloat16;
    case DType::bf16: return kBfloat16;
    case DType::f32: return kFloat32;
    default: return kFloat64;
  }
}

bool is_part_of(const ir::Graph& graph, ir::Id id, std::string_view type) {
  return graph[id].origin >= 0 && graph.origins[graph[id].origin].type == type;
}

bool decides(const ir::Graph& graph, ir::Id id) {
  const ir::Node& node = graph[id];
  if (node.op == Op::result) return !is_float(node.dtype);
  if (node.op == Op::suppress) return true;
  if ((node.op != Op::map && node.op != Op::sort) || !is_float(graph[node.inputs.back()].dtype)) return false;
  if (is_quantised(graph[node.inputs.back()].dtype)) return false;
  return !is_float(node.dtype) || is_quantised(node.dtype) || ir::rounds_to_integer(node.fn);
}

Storage::Storage(const ir::Graph& graph, Numerics numerics)
    : graph_(&graph), numerics_(numerics), named_(graph.nodes.size()) {
  for (const ir::Port& port : graph.outputs) {
    named_[port.id] = named_[ir::base_of(graph, port.id)] = true;
    names_float64_ = names_float64_ || graph[port.id].dtype == DType::f64;
  }
}

Format Storage::format(const ir::Graph& graph, ir::Id id) const {
  const ir::Node& node = graph[id];
  // Where isobit's formulas choose float64 on their own, as for a Resize's coordinates, others use float32.
  if (node.dtype == DType::f64 && !names_float64_) return kFloat32;
  const bool inside_a_formula = !is_named(graph, id) && (node.keep_fp32 || node.op == Op::reduce);
  const bool narrows = numerics_.precision == Precision::fp16 || numerics_.precision == Precision::bf16;
  if (node.dtype != DType::f32 || !narrows || inside_a_formula) return format_of(node.dtype);
  return numerics_.precision == Precision::fp16 ? kFloat16 : kBfloat16;
}

bool Storage::rounds(const ir::Graph& graph, ir::Id id) const {
  const ir::Node& node = graph[id];
  if (!is_float(node.dtype) || is_quantised(node.dtype)) return false;
  if (node.op == Op::constant || node.op == Op::input || is_product(node) || ir::is_composite(node.op)) return true;
  if (node.op == Op::fft || node.op == Op::pool_bins || node.op == Op::paged_attention) return true;
  if (node.op == Op::scatter && node.fn == Fn::cast) return false;
  if (node.op != Op::map && node.op != Op::reduce && node.op != Op::scan && node.op != Op::scatter) return false;
  const bool passes_operands_on = node.fn == Fn::cast || node.fn == Fn::select || node.fn == Fn::neg ||
                                  node.fn == Fn::abs || node.fn == Fn::min || node.fn == Fn::max;
  const ir::Id operand = node.op == Op::map ? node.inputs.back() : node.inputs[0];
  if (!passes_operands_on || !is_float(graph[operand].dtype)) return true;
  return std::ranges::any_of(node.inputs, [&](ir::Id input) {
    return is_float(graph[input].dtype) && format(graph, ir::base_of(graph, input)).epsilon < format(graph, id).epsilon;
  });
}

}  // namespace isobit::check
