#include "onnx/network.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "onnx/proto.hpp"
#include "onnx/tensors.hpp"

namespace isobit::onnx {
namespace {

std::vector<std::string> texts_of(const proto::Names& names) {
  std::vector<std::string> texts;
  texts.reserve(names.size());
  for (const std::string_view name : names) texts.push_back(valid_utf8(name));
  return texts;
}

/// Only a cast that needs no scale. Pixels may come as uint8.
void expect_plain_cast(const std::string& port, DType own, DType wanted, bool is_input) {
  if (is_float(own) == is_float(wanted) || (is_input && wanted == DType::u8)) return;
  fail(
      "'{}' is {} in the model, and cannot become {}, since that needs a scale. Put a Cast or a Q/DQ node in the "
      "model.",
      port, name_of(own), name_of(wanted));
}

ir::Node cast_of(const ir::Graph& graph, ir::Id id, DType dtype) {
  return {.op = ir::Op::map, .dtype = dtype, .shape = graph[id].shape, .inputs = {id}, .fn = ir::Fn::cast};
}

void retype_inputs(ir::Graph& graph, const std::map<std::string, DType>& types) {
  std::vector<ir::Node> old = std::exchange(graph.nodes, {});
  std::vector<ir::Id> moved;
  for (ir::Node& node : old) {
    for (ir::Id& input : node.inputs) input = moved[input];
    const ir::Id id = graph.size();
    ir::Node& added = graph.nodes.emplace_back(std::move(node));
    if (added.op == ir::Op::input) {
      ir::Port& port = graph.inputs[added.as<ir::attr::Position>().index];
      port.id = id;
      if (const auto wanted = types.find(port.name); wanted != types.end() && wanted->second != added.dtype) {
        expect_plain_cast(port.name, added.dtype, wanted->second, true);
        graph.nodes.push_back(cast_of(graph, id, std::exchange(added.dtype, wanted->second)));
      }
    }
    moved.push_back(graph.size() - 1);
  }
  for (ir::Port& port : graph.outputs) port.id = moved[port.id];
}

}  // namespace

bool Outline::is_quantised() const {
  return std::ranges::any_of(layers, [](const Layer& layer) { return layer.type.ends_with("DequantizeLinear"); });
}

Outline read_outline(std::string_view bytes) try {
  const proto::Model model = proto::parse(bytes);
  Outline outline;
  std::set<std::string_view> seen;
  for (const proto::Tensor& tensor : model.graph.initializers) {
    seen.insert(tensor.name);
    try {
      outline.weights.push_back(
          {valid_utf8(tensor.name), to_dtype(tensor.values ? tensor.values->type : tensor.type), tensor.shape});
    } catch (const Error&) {
      continue;  // No tensor of an engine has its type.
    }
  }
  for (const proto::ValueInfo& input : model.graph.inputs) {
    if (seen.insert(input.name).second) outline.inputs.push_back(valid_utf8(input.name));
  }
  for (const proto::ValueInfo& output : model.graph.outputs) outline.outputs.push_back(valid_utf8(output.name));
  for (const proto::Node& node : model.graph.nodes) {
    outline.layers.push_back({valid_utf8(!node.name.empty() || node.outputs.empty() ? node.name : node.outputs[0]),
                              valid_utf8(node.type), texts_of(node.inputs), texts_of(node.outputs)});
  }
  return outline;
} catch (const Rejection& error) {
  fail("{}. Check the model with onnx.checker.", valid_utf8(error.what()));
}

void PortEdits::declare(proto::Graph& graph) const {
  for (proto::ValueInfo& input : graph.inputs) {
    const auto sizes = input_shapes.find(valid_utf8(input.name));
    if (sizes == input_shapes.end()) continue;
    if (sizes->second.size() > ir::kHighestRank)
      fail("input '{}' is given more than {} axes. Give it fewer.", sizes->first, ir::kHighestRank);
    // An axis keeps its name, which ties it to those of other inputs.
    if (!input.shape || input.shape->size() != sizes->second.size()) input.shape.emplace(sizes->second.size());
    for (std::size_t axis = 0; axis < sizes->second.size(); ++axis) input.shape->at(axis).size = sizes->second[axis];
  }
  if (outputs.empty()) return;
  graph.outputs.clear();
  for (const std::string& name : outputs) graph.outputs.push_back({.name = name, .shape = {}});
}

void PortEdits::restore_names(ir::InputRanges& profile) const {
  ir::InputRanges restored;
  for (auto& [name, ranges] : profile) {
    const auto renamed = std::ranges::find(names, name, &decltype(names)::value_type::second);
    restored[renamed == names.end() ? name : renamed->first] = std::move(ranges);
  }
  profile = std::move(restored);
}

void PortEdits::finish(ir::Graph& graph) const {
  if (!types.empty()) retype_inputs(graph, types);
  for (ir::Port& port : graph.outputs) {
    const auto wanted = types.find(port.name);
    if (wanted == types.end() || wanted->second == graph[port.id].dtype) continue;
    expect_plain_cast(port.name, graph[port.id].dtype, wanted->second, false);
    graph.nodes.push_back(cast_of(graph, port.id, wanted->second));
    port.id = graph.size() - 1;
  }
  for (std::vector<ir::Port>* ports : {&graph.inputs, &graph.outputs}) {
    for (ir::Port& port : *ports) {
      if (const auto name = names.find(port.name); name != names.end()) port.name = name->second;
    }
  }
}

}  // namespace isobit::onnx
