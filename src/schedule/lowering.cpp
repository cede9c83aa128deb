#include "schedule/lowering.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "ir/attention.hpp"
#include "ir/plugin.hpp"
#include "ir/weight_blocks.hpp"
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
  Lowerer(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion, const Turns& turns,
          const BodyPlanner& plan_body)
      : graph_(graph),
        layouts_(layouts),
        turns_(turns),
        varies_(turns.varying_nodes(graph)),
        plan_body_(plan_body),
        fusion_(std::move(fusion)),
        buffers_(graph.nodes.size(), -1) {}

  Plan run() && {
    plan_.symbols = graph_.symbols;
    plan_.requirements = graph_.requirements;
    plan_.origins = graph_.origins;
    plan_.turn = turns_.symbol;
    for (const ir::Port& port : graph_.inputs)
      plan_.inputs.push_back({port.name, graph_[port.id].dtype, graph_[port.id].shape, buffer_of(port.id)});
    for (const ir::Port& port : graph_.outputs) {
      const Node& node = graph_[port.id];
      const auto position = static_cast<int>(plan_.outputs.size());
      if (const Id base = ir::base_of(graph_, port.id);
          graph_[base].op == Op::update && fusion_.placements[base].port == position) {
        plan_.outputs.push_back({port.name, node.dtype, node.shape, buffer_of(base)});
        continue;
      }
      plan_.outputs.push_back({port.name, node.dtype, node.shape, static_cast<int>(plan_.buffers.size())});
      plan_.buffers.push_back({.kind = Buffer::Kind::output,
                               .dtype = node.dtype,
                               .elements = turns_.output_layout(position, node.shape).elements,
                               .port = position});
    }
    for (Id id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op == Op::result) results_.emplace(graph_[id].inputs[0], id);
    }
    // Backwards, so that a group knows by its turn which of its tensors the others read.
    for (int group = static_cast<int>(fusion_.groups.size()) - 1; group >= 0; --group) lower_group(group);
    std::ranges::reverse(plan_.kernels);
    move_invariants_first(plan_, {kernel_varies_.rbegin(), kernel_varies_.rend()});
    find_lifetimes(plan_);
    return std::move(plan_);
  }

 private:
  int buffer_of(Id id) {
    if (buffers_[id] >= 0) return buffers_[id];
    const Node& node = graph_[id];
    const Placement& placement = fusion_.placements[id];
    if (node.op == Op::update) return buffer_of(ir::base_of(graph_, node.inputs[0]));
    if (placement.port >= 0) return plan_.outputs[placement.port].buffer;
    const Layout layout = layouts_.of(id);
    Buffer buffer{.kind = Buffer::Kind::temporary, .dtype = node.dtype, .elements = layout.elements, .data = node.data};
    if (node.op == Op::constant) buffer.kind = Buffer::Kind::constant;
    if (node.op == Op::input || (node.op == Op::result && !is_placed_result(graph_, id))) {
      buffer.kind = node.op == Op::input ? Buffer::Kind::input : Buffer::Kind::result;
      buffer.port = static_cast<int>(node.as<ir::attr::Position>().index);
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
    if (!found) fail("internal error: an operand of a {} is not strided. Please report this.", name_of(kernel.kind()));
    found->slot = base_slot(kernel, id);
    return *found;
  }

  void describe_contraction(Kernel& kernel, const Node& node) {
    Contraction& product = kernel.work.emplace<Contraction>();
    const Node& x = graph_[node.inputs[0]];
    product.order = ir::sum_order_of(node);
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
    if (!ir::has_weight_blocks(node)) return;
    const auto [bits, length] = ir::weight_blocks_of(graph_, node);
    product.blocks = {bits, length, base_slot(kernel, node.inputs[2])};
  }

  void describe_attention(Kernel& kernel, int position) {
    const Node& node = graph_[fusion_.groups[position].root];
    Attention& attention = kernel.work.emplace<Attention>();
    static_cast<ir::attr::Attention&>(attention) = node.as<ir::attr::Attention>();
    attention.dtype = node.dtype;
    attention.keys = graph_[node.inputs[1]].shape[1];
    attention.depth = graph_[node.inputs[0]].shape[2].bounds().high;
    attention.q = operand(kernel, node.inputs[0]);
    attention.k = operand(kernel, node.inputs[1]);
    attention.v = operand(kernel, node.inputs[2]);
    const ir::AttentionInputs inputs(graph_, node);
    if (inputs.first_key) attention.first_key = operand(kernel, *inputs.first_key);
    if (inputs.scale) attention.open_scale = operand(kernel, *inputs.scale);
    if (inputs.survey) attention.survey = operand(kernel, *inputs.survey);
    if (inputs.biases.empty()) return;
    Kernel bias;
    bias.work = Reduction{};
    bias.extents = graph_[inputs.biases[0]].shape;
    ProgramWriter(graph_, layouts_, fusion_, position, bias, [&](Id id) {
      return slot_of(kernel, buffer_of(id));
    }).write_terms(inputs.biases[0]);
    kernel.origins = bias.origins;
    attention.bias = std::make_shared<const Kernel>(std::move(bias));
  }

  int add_temporary(DType dtype, const Shape& shape) {
    plan_.buffers.push_back({.kind = Buffer::Kind::temporary, .dtype = dtype, .elements = product(shape)});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  /// A plugin or a counted loop writes all its results, also those that nobody reads.
  void add_all_results(Kernel& kernel, Id id, const std::vector<DType>& types) {
    std::vector<int> buffers(types.size(), -1);
    for (auto [result, end] = results_.equal_range(id); result != end; ++result)
      buffers[graph_[result->second].as<ir::attr::Position>().index] = buffer_of(result->second);
    for (int position = 0; position < std::ssize(buffers); ++position) {
      if (buffers[position] < 0)
        buffers[position] = add_temporary(types[position], ir::result_shape(graph_[id], position));
    }
    kernel.buffers.insert(kernel.buffers.end(), buffers.begin(), buffers.end());
  }

  void add_results_and_spares(Kernel& kernel, Id id) {
    const Control& loop = kernel.as<Control>();
    std::vector<DType> types;
    for (const PortPlan& output : loop.bodies[0]->outputs) types.push_back(output.dtype);
    add_all_results(kernel, id, types);
    for (std::size_t i = loop.stacked; i < types.size(); ++i)
      kernel.buffers.push_back(add_temporary(types[i], loop.result_shapes[i]));
  }

  void describe_host_step(Kernel& kernel, Id id) {
    const Node& node = graph_[id];
    if (node.op == Op::measure) {
      kernel.work = Measure{node.as<ir::attr::Measure>().symbol, node.exprs[0], node.exprs[1]};
      return;
    }
    std::vector<Shape> arguments;
    arguments.reserve(node.inputs.size());
    for (const Id input : node.inputs) arguments.push_back(graph_[input].shape);
    std::vector<Shape> results(node.plugin ? node.plugin->types.size() : node.bodies[0]->outputs.size());
    for (int position = 0; position < std::ssize(results); ++position)
      results[position] = ir::result_shape(node, position);
    if (node.plugin) {
      kernel.work = PluginStep{node.plugin, arguments, results};
      return add_all_results(kernel, id, node.plugin->types);
    }
    const auto& attributes = node.as<ir::attr::Control>();
    Control control{attributes.is_loop, arguments, results,
                    attributes.symbols, {},        static_cast<std::size_t>(attributes.stacked)};
    if (attributes.is_counted) control.count = node.exprs[0];
    for (const auto& body : node.bodies)
      control.bodies.push_back(std::make_shared<const Plan>(plan_body_(node, *body)));
    kernel.work = std::move(control);
    if (attributes.is_counted) return add_results_and_spares(kernel, id);
    for (auto [result, end] = results_.equal_range(id); result != end; ++result)
      kernel.buffers.push_back(buffer_of(result->second));
  }

  /// The kinds that take whole dense tensors, one per slot.
  void describe_whole(Kernel& kernel, Id id) {
    const Node& node = graph_[id];
    for (const Id input : node.inputs) kernel.buffers.push_back(buffer_of(ir::base_of(graph_, input)));
    if (ir::is_on_host(node.op)) return describe_host_step(kernel, id);
    kernel.buffers.push_back(buffer_of(id));
    node.op == Op::paged_attention ? describe_paged_attention(kernel, node) : describe_algorithm(kernel, node);
  }

  void describe_paged_attention(Kernel& kernel, const Node& node) {
    PagedAttention& attention = kernel.work.emplace<PagedAttention>();
    const Shape& cache = graph_[node.inputs[PagedAttention::kKeys]].shape;
    const Shape& table = graph_[node.inputs[PagedAttention::kTable]].shape;
    static_cast<ir::attr::Attention&>(attention) = node.as<ir::attr::Attention>();
    attention.dtype = node.dtype;
    attention.heads = node.shape[1].bounds().high;
    attention.shared_heads = cache[2].bounds().high;
    attention.depth = cache[3].bounds().high;
    attention.page_size = cache[1].bounds().high;
    attention.window = node.exprs[0].bounds().high;
    attention.pages = cache[0];
    attention.table_width = table[1];
    attention.keys = operand(kernel, node.inputs[PagedAttention::kKeys]);
    attention.values = operand(kernel, node.inputs[PagedAttention::kValues]);
    kernel.extents = {node.shape[0], table[0]};
  }

  void describe_algorithm(Kernel& kernel, const Node& node) const {
    const Node& x = graph_[node.inputs[0]];
    const std::span shape(node.shape);
    const auto rows = [&](std::size_t axes) {
      return Shape{product(shape.first(shape.size() - axes)), x.shape.back()};
    };
    switch (node.op) {
      case Op::scan:
        kernel.work = Scan{x.dtype, node.fn, node.as<ir::attr::Scan>().order};
        kernel.extents = rows(1);
        // A third extent counts the rows that are interleaved.
        if (const int axes = layouts_.interleaved_axes(node.inputs[0]))
          kernel.extents.push_back(product(shape.last(axes + 1).first(axes)));
        return;
      case Op::sort:
        kernel.work = Sort{x.dtype, node.as<ir::attr::Sort>().descending, shape.back()};
        kernel.extents = rows(1);
        return;
      case Op::suppress:
        kernel.work = Suppress{strided_operand(graph_, layouts_, node.inputs[1], 0).value_or(Operand{})};
        kernel.extents = {shape[0], shape[1], x.shape[1], shape[2]};
        return;
      case Op::pool_bins:
        kernel.work = PoolBins{x.dtype, node.fn, x.shape[0], x.shape[1], x.shape[2]};
        kernel.extents = node.shape;
        return;
      case Op::fft:
        kernel.work = Fft{x.shape[x.rank() - 2] == 2, node.as<ir::attr::Fft>().inverse};
        kernel.extents = rows(2);
        return;
      default: {
        const std::span indexed = shape.first(node.inputs.size() - 2);
        kernel.work = Scatter{x.dtype, node.fn};
        kernel.extents = {product(graph_[node.inputs[2]].shape), product(shape.subspan(indexed.size()))};
        kernel.extents.insert(kernel.extents.end(), indexed.begin(), indexed.end());
      }
    }
  }

  void describe_program(Kernel& kernel, int position) {
    const Group& group = fusion_.groups[position];
    if (group.kind == Kind::reduction) kernel.work = Reduction{};
    if (group.kind == Kind::contraction) describe_contraction(kernel, graph_[group.root]);
    if (group.kind == Kind::attention) describe_attention(kernel, position);
    ProgramWriter writer(graph_, layouts_, fusion_, position, kernel,
                         [&](Id id) { return slot_of(kernel, buffer_of(id)); });
    for (const Store& store : group.stores)
      writer.write(store, slot_of(kernel, store.port >= 0 ? plan_.outputs[store.port].buffer : buffer_of(store.owner)));
    if (kernel.is<Pointwise>() || kernel.is<Reduction>()) simplify_loops(kernel);
  }

  void lower_group(int position) {
    const Group& group = fusion_.groups[position];
    const Node& root = graph_[group.root];
    if (group.has_program && group.stores.empty()) return;
    Kernel kernel;
    kernel.extents = group.extents;
    group.has_program ? describe_program(kernel, position) : describe_whole(kernel, group.root);
    if (root.origin >= 0) kernel.origins.push_back(root.origin);
    std::ranges::sort(kernel.origins);
    kernel.origins.erase(std::ranges::unique(kernel.origins).begin(), kernel.origins.end());
    plan_.kernels.push_back(std::move(kernel));
    const auto varies = [&](const Store& store) { return store.port >= 0 || varies_[store.value]; };
    kernel_varies_.push_back(varies_[group.root] || std::ranges::any_of(group.stores, varies));
  }

  const ir::Graph& graph_;
  Layouts<ir::Graph>& layouts_;
  const Turns& turns_;
  /// From turn to turn: by node, and by kernel in the order of lowering.
  std::vector<bool> varies_, kernel_varies_;
  const BodyPlanner& plan_body_;
  Fusion fusion_;
  std::vector<int> buffers_;
  std::multimap<Id, Id> results_;
  Plan plan_;
};

}  // namespace

Plan lower(const ir::Graph& graph, Layouts<ir::Graph>& layouts, Fusion fusion, const Turns& turns,
           const BodyPlanner& plan_body) {
  return Lowerer(graph, layouts, std::move(fusion), turns, plan_body).run();
}

}  // namespace isobit::schedule
