#include "schedule/lowering.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ir/plugin.hpp"
#include "schedule/loops.hpp"
#include "schedule/operands.hpp"
#include "schedule/program_writer.hpp"

namespace isobit::schedule {
namespace {

using ir::Id;
using ir::Node;
using ir::Op;
using Kind = Kernel::Kind;

class Lowerer {
 public:
  Lowerer(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion)
      : graph_(graph), layouts_(layouts), fusion_(std::move(fusion)), buffers_(graph.nodes.size(), -1) {}

  Plan run() && {
    plan_.symbols = graph_.symbols;
    plan_.requirements = graph_.requirements;
    plan_.origins = graph_.origins;
    for (const ir::Port& port : graph_.inputs)
      plan_.inputs.push_back({port.name, graph_[port.id].dtype, graph_[port.id].shape, buffer_of(port.id)});
    for (const ir::Port& port : graph_.outputs) {
      const Node& node = graph_[port.id];
      const auto position = static_cast<int>(plan_.outputs.size());
      plan_.outputs.push_back({port.name, node.dtype, node.shape, static_cast<int>(plan_.buffers.size())});
      plan_.buffers.push_back(
          {.kind = Buffer::Kind::output, .dtype = node.dtype, .elements = product(node.shape), .port = position});
    }
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op == Op::result) results_.emplace(graph_[id].inputs[0], id);
    }
    // Backwards, so that a group knows by its turn which of its tensors the others read.
    for (int group = static_cast<int>(fusion_.groups.size()) - 1; group >= 0; --group) lower_group(group);
    std::ranges::reverse(plan_.kernels);
    for (int step = 0; step < std::ssize(plan_.kernels); ++step) {
      for (const int id : plan_.kernels[step].buffers) {
        Buffer& buffer = plan_.buffers[id];
        if (buffer.first < 0) buffer.first = step;
        buffer.last = step;
      }
    }
    return std::move(plan_);
  }

 private:
  int buffer_of(Id id) {
    if (buffers_[id] >= 0) return buffers_[id];
    const Node& node = graph_[id];
    const Placement& placement = fusion_.placements[id];
    if (placement.port >= 0) return plan_.outputs[placement.port].buffer;
    const Layout layout = layouts_.of(id);
    Buffer buffer{.kind = Buffer::Kind::temporary, .dtype = node.dtype, .elements = layout.elements, .data = node.data};
    if (node.op == Op::constant) buffer.kind = Buffer::Kind::constant;
    if (node.op == Op::input || (node.op == Op::result && graph_[node.inputs[0]].op == Op::control)) {
      buffer.kind = node.op == Op::input ? Buffer::Kind::input : Buffer::Kind::result;
      buffer.port = static_cast<int>(node.ints[0]);
    }
    if (!placement.stored) {
      invariant(placement.group >= 0, "a loose tensor is read from memory");
      fusion_.groups[placement.group].stores.push_back(
          {.value = id, .index = placement.index, .layout = layout, .owner = id});
    }
    plan_.buffers.push_back(std::move(buffer));
    return buffers_[id] = static_cast<int>(plan_.buffers.size()) - 1;
  }

  static int slot_of(Kernel& kernel, int buffer) {
    if (std::ranges::count(kernel.buffers, buffer) == 0) kernel.buffers.push_back(buffer);
    return static_cast<int>(std::ranges::find(kernel.buffers, buffer) - kernel.buffers.begin());
  }

  int base_slot(Kernel& kernel, Id id) { return slot_of(kernel, buffer_of(ir::base_of(graph_, id))); }

  Operand operand(Kernel& kernel, Id id, std::int64_t groups = 0) {
    std::optional<Operand> found = strided_operand(graph_, layouts_, id, groups);
    if (!found) fail("internal error: an operand of a {} is not strided. Please report this.", name_of(kernel.kind));
    found->slot = base_slot(kernel, id);
    return *found;
  }

  void describe_contraction(Kernel& kernel, const Node& node) {
    Contraction& product = kernel.contraction;
    const Node& x = graph_[node.inputs[0]];
    product.summation = ir::summation_of(node);
    product.dtype = x.dtype;
    product.images = x.shape[1];
    product.channels = x.shape.back();
    std::int64_t groups = 0;
    if (node.op == Op::conv) {
      const ir::ConvGeometry geometry = ir::geometry_of(node);
      const Ints filter = evaluate(graph_[node.inputs[1]].shape, {});
      product.depthwise = kernel.extents[kBatchIndex] != geometry.groups;
      groups = product.depthwise ? 1 : geometry.groups;
      product.images = x.shape[0];
      product.channels = filter.back();
      product.in_space = {x.shape.begin() + 1, x.shape.end() - 1};
      product.out_space = {node.shape.begin() + 1, node.shape.end() - 1};
      product.padding = geometry.padding;
      product.taps = {filter.begin() + 1, filter.end() - 1};
      product.strides = geometry.strides;
      product.dilations = geometry.dilations;
    }
    product.a = operand(kernel, node.inputs[0], groups);
    product.a.strides.pop_back();
    product.b = base_slot(kernel, node.inputs[1]);
  }

  void describe_attention(Kernel& kernel, const Node& node) {
    Attention& attention = kernel.attention;
    attention.dtype = node.dtype;
    attention.keys = graph_[node.inputs[1]].shape[1];
    attention.depth = graph_[node.inputs[0]].shape[2].bounds().high;
    attention.scale = static_cast<float>(node.reals[0]);
    attention.nan_guard = node.ints[0] != 0;
    attention.q = operand(kernel, node.inputs[0]);
    attention.k = operand(kernel, node.inputs[1]);
    attention.v = operand(kernel, node.inputs[2]);
    for (const Id bias : std::span(node.inputs).subspan(3))
      attention.biases.push_back({operand(kernel, bias), graph_[bias].dtype});
  }

  /// A plugin writes all its results, also those that nobody reads.
  void add_plugin_results(Kernel& kernel, Id id) {
    const Node& node = graph_[id];
    std::vector<int> buffers(node.plugin->types.size(), -1);
    for (auto [result, end] = results_.equal_range(id); result != end; ++result)
      buffers[graph_[result->second].ints[0]] = buffer_of(result->second);
    for (int position = 0; position < std::ssize(buffers); ++position) {
      if (buffers[position] >= 0) continue;
      buffers[position] = static_cast<int>(plan_.buffers.size());
      plan_.buffers.push_back({.kind = Buffer::Kind::temporary,
                               .dtype = node.plugin->types[position],
                               .elements = product(ir::result_shape(node, position))});
    }
    kernel.buffers.insert(kernel.buffers.end(), buffers.begin(), buffers.end());
  }

  /// The kinds that take whole dense tensors, one per slot.
  void describe_whole(Kernel& kernel, Id id) {
    const Node& node = graph_[id];
    kernel.node = node;
    if (!node.inputs.empty()) kernel.element = graph_[node.inputs[0]].dtype;
    for (const Id input : node.inputs) kernel.buffers.push_back(buffer_of(ir::base_of(graph_, input)));
    if (ir::has_results(node.op)) {
      for (const Id input : node.inputs) kernel.argument_shapes.push_back(graph_[input].shape);
    }
    if (kernel.kind == Kind::plugin) add_plugin_results(kernel, id);
    if (kernel.kind == Kind::control) {
      for (auto [result, end] = results_.equal_range(id); result != end; ++result)
        kernel.buffers.push_back(buffer_of(result->second));
    }
    if (kernel.is_host_step()) return;
    kernel.buffers.push_back(buffer_of(id));
    const std::span shape(node.shape);
    if (kernel.kind == Kind::scatter) {
      const std::size_t indexed = node.inputs.size() - 2;
      kernel.extents = {product(graph_[node.inputs[2]].shape), product(shape.subspan(indexed))};
      kernel.extents.insert(kernel.extents.end(), shape.begin(), shape.begin() + static_cast<std::ptrdiff_t>(indexed));
    } else {
      kernel.extents = {product(shape.first(shape.size() - 1)), shape.back()};
    }
  }

  void lower_group(int position) {
    const Group& group = fusion_.groups[position];
    const Node& root = graph_[group.root];
    Kernel kernel;
    kernel.kind = group.kind;
    kernel.extents = group.extents;
    if (group.kind > Kind::attention) {
      describe_whole(kernel, group.root);
    } else {
      if (group.stores.empty()) return;
      if (group.kind == Kind::contraction) describe_contraction(kernel, root);
      if (group.kind == Kind::attention) describe_attention(kernel, root);
      ProgramWriter writer(graph_, layouts_, fusion_, position, kernel,
                           [&](Id id) { return slot_of(kernel, buffer_of(id)); });
      for (const Store& store : group.stores) {
        writer.write(store,
                     slot_of(kernel, store.port >= 0 ? plan_.outputs[store.port].buffer : buffer_of(store.owner)));
      }
      if (group.kind <= Kind::reduction) simplify_loops(kernel);
    }
    if (root.origin >= 0) kernel.origins.push_back(root.origin);
    std::ranges::sort(kernel.origins);
    kernel.origins.erase(std::ranges::unique(kernel.origins).begin(), kernel.origins.end());
    plan_.kernels.push_back(std::move(kernel));
  }

  const ir::Graph& graph_;
  Layouts<ir::Graph>& layouts_;
  Fusion fusion_;
  std::vector<int> buffers_;
  std::multimap<Id, Id> results_;
  Plan plan_;
};

}  // namespace

Plan lower(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion) {
  return Lowerer(graph, layouts, std::move(fusion)).run();
}

}  // namespace isobit::schedule
