#include "check/model.hpp"

#include <algorithm>

#include "base/file.hpp"
#include "base/text.hpp"
#include "engine/front_ends.hpp"
#include "ir/variants.hpp"
#include "onnx/proto.hpp"

namespace isobit::check {
namespace {

std::vector<onnx::proto::Node> onnx_nodes(std::string_view bytes) {
  try {
    return onnx::proto::parse(bytes).graph.nodes;
  } catch (const Error&) {
    return {};  // another front end has read it
  }
}

}  // namespace

Model Model::from_file(const std::filesystem::path& path) {
  ir::Model model = engine::reader_of_file(path)({.all_outputs = true});
  return {std::move(model), MappedFile(path).bytes()};
}

Model Model::from_bytes(std::string_view bytes) {
  return {engine::reader_of_bytes(bytes)({.all_outputs = true}), bytes};
}

Model::Model(ir::Model model, std::string_view bytes) : model_(std::move(model)) {
  for (const onnx::proto::Node& node : onnx_nodes(bytes)) {
    for (const std::string_view output : node.outputs) {
      producers_[valid_utf8(output)] = {valid_utf8(node.name.empty() ? node.outputs[0] : node.name),
                                        valid_utf8(node.type)};
      places_.emplace(valid_utf8(output), places_.size());
    }
  }
  order_tensors();
}

Model Model::for_inputs(const std::map<std::string, Tensor>& inputs) const {
  Model chosen = *this;
  chosen.model_.graph = ir::variant_for(model_, inputs);
  chosen.order_tensors();
  return chosen;
}

void Model::order_tensors() {
  tensors_ = model_.graph.outputs;
  std::ranges::stable_sort(tensors_, {}, [&](const ir::Port& port) { return std::pair(port.id, places_[port.name]); });
}

ir::Origin Model::producer(const ir::Port& tensor) const {
  if (const auto found = producers_.find(tensor.name); found != producers_.end()) return found->second;
  const int origin = graph()[tensor.id].origin;
  return origin >= 0 ? graph().origins[origin] : ir::Origin{tensor.name, "Input"};
}

std::optional<std::int64_t> Model::index_limit(const ir::Port& input) const {
  std::optional<std::int64_t> limit;
  std::vector<bool> holds_input(graph().nodes.size());
  holds_input[input.id] = true;
  for (ir::Id id = input.id + 1; id < graph().size(); ++id) {
    const ir::Node& node = graph()[id];
    const bool moves = ir::is_view(node.op) || node.op == ir::Op::concat || node.op == ir::Op::pad ||
                       node.is(ir::Fn::cast) || node.is(ir::Fn::select);
    holds_input[id] = moves && is_integer(node.dtype) &&
                      std::ranges::any_of(node.inputs, [&](ir::Id operand) { return holds_input[operand]; });
    if (node.op != ir::Op::gather) continue;
    for (std::size_t axis = 0; axis + 1 < node.inputs.size(); ++axis) {
      const std::optional<std::int64_t> size = graph()[node.inputs[0]].shape[axis].constant();
      if (size && holds_input[node.inputs[axis + 1]]) limit = std::min(*size, limit.value_or(*size));
    }
  }
  return limit;
}

}  // namespace isobit::check
