#include "onnx/scope.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "ir/idle_views.hpp"
#include "onnx/call.hpp"
#include "onnx/custom.hpp"
#include "onnx/node_order.hpp"
#include "onnx/operators.hpp"
#include "ops/layout.hpp"
#include "ops/sizes.hpp"

namespace isobit::onnx {
namespace {

constexpr std::int64_t kMostSeeds = std::int64_t{1} << 31;

std::string name_of(const proto::Node& node) {
  return valid_utf8(!node.name.empty() || node.outputs.empty() ? node.name : node.outputs[0]);
}

/// Each expansion copies a node's name and walks its operands, so one with kilobytes of these counts as several.
/// Some operators do nothing at some sizes, like a Slice that ends beyond its axis. A node of the kind that they give
/// at other sizes then takes their place, until patterns and types are decided.
void mark_if_idle(const proto::Node& node, const std::vector<ir::Id>& operands, Item& result) {
  auto* x = std::get_if<ops::Value>(&result);
  if (x == nullptr || !is_float(x->dtype()) || x->rank() == 0 || x->node().op == ir::Op::constant) return;
  const auto is_among = [&](std::initializer_list<std::string_view> types) {
    return std::ranges::count(types, node.type) > 0;
  };
  const bool is_operand = std::ranges::count(operands, x->id()) > 0;
  if (is_among({"Flatten", "Reshape"}) && x->node().op != ir::Op::reshape) {
    *x = x->sibling(ir::add_idle_view(x->builder(), x->id(), ir::Op::reshape));
  } else if (is_operand && is_among({"Gather", "Slice", "Split", "Tile"})) {
    *x = x->sibling(ir::add_idle_view(x->builder(), x->id(), ir::Op::slice));
  } else if (is_operand && is_among({"Concat", "Pad"})) {
    *x = x->sibling(ir::add_idle_view(x->builder(), x->id(), ir::Op::pad));
  }
}

double weight_of(const proto::Node& node) {
  std::size_t bytes = node.name.size() + node.type.size() + 16 * node.attributes.size();
  for (const proto::Names* names : {&node.inputs, &node.outputs}) {
    for (const std::string_view name : *names) bytes += 16 + name.size();
  }
  const std::size_t kilobytes = bytes / 1024;
  return static_cast<double>(1 + kilobytes);
}

}  // namespace

bool Sequence::is_ragged() const {
  if (ragged || tensors.empty()) return ragged.has_value();
  const Shape first = stacked ? stacked->sizes(1, stacked->rank()) : tensors[0].shape();
  return std::ranges::any_of(tensors, [&](ops::Value x) { return x.shape() != first; });
}

const ops::Values& Sequence::as_list() const {
  if (!is_list()) fail("the sequence's length is not fixed. Build with shapes that fix it, if it follows from sizes.");
  return tensors;
}

ops::Value Sequence::as_stack() const {
  if (carried_as != nullptr) refuse_reading_a_carried_sequence();
  if (ragged) return stack(as_ragged());
  if (!stacked) return stack(tensors, 0);
  return tensors.empty() ? *stacked : ops::concat({*stacked, stack(tensors, 0)}, 0);
}

ops::Ragged Sequence::as_ragged(int leading) const {
  if (carried_as != nullptr) refuse_reading_a_carried_sequence();
  if (is_list()) return ragged_of(tensors, leading);
  const ops::Ragged front = ragged ? *ragged : ragged_of_slices(*stacked, leading);
  return tensors.empty() ? front : joined(front, ragged_of(tensors, front.leading));
}

void refuse_reading_a_carried_sequence() {
  fail(
      "a loop of unknown length may only append to a sequence. Build with shapes that fix its length, if that follows "
      "from sizes.");
}

ops::Value as_tensor(const Item& item) {
  if (const auto* value = std::get_if<ops::Value>(&item)) return *value;
  if (std::holds_alternative<std::monostate>(item)) reject("a tensor is missing");
  fail("a sequence stands where only a tensor is supported. Use another file of this model.");
}

Item with_each_tensor(Item item, const std::function<ops::Value(ops::Value)>& change) {
  if (auto* value = std::get_if<ops::Value>(&item)) *value = change(*value);
  if (auto* sequence = std::get_if<Sequence>(&item)) {
    if (sequence->stacked) sequence->stacked = change(*sequence->stacked);
    if (std::optional<ops::Ragged>& ragged = sequence->ragged) {
      for (ops::Value* part : {&ragged->elements, &ragged->shapes, &ragged->shared}) *part = change(*part);
    }
    for (ops::Value& value : sequence->tensors) value = change(value);
  }
  return item;
}

proto::Names names_of(const std::vector<proto::ValueInfo>& values) {
  proto::Names names;
  for (const proto::ValueInfo& value : values) names.push_back(value.name);
  return names;
}

Translation::Translation(const proto::Model& model, const ir::ReadOptions& options)
    : tensors(options.folder, options.copied),
      fp32(options.keep_fp32),
      plugins(options.plugins),
      takes_seeds(options.takes_seeds) {
  for (const proto::Function& function : model.functions)
    functions[{function.domain, function.name, function.overload}] = &function;
  std::map<const proto::Function*, double> known;
  kExpandedNodeLimit.check(count_expanded(model.graph.nodes, 0, known));
}

double Translation::count_expanded(const std::vector<proto::Node>& nodes, int level,
                                   std::map<const proto::Function*, double>& known) const {
  kNestingLimit.check(level);
  double count = 0;
  for (const proto::Node& node : nodes) {
    count += weight_of(node);
    for (const proto::Attribute& attribute : node.attributes) {
      if (attribute.graph) count += count_expanded(attribute.graph->nodes, level + 1, known);
    }
    if (const proto::Function* function = function_of(node)) {
      if (!known.contains(function)) known.emplace(function, count_expanded(function->nodes, level + 1, known));
      count += known.at(function);
    }
  }
  return count;
}

const proto::Function* Translation::function_of(const proto::Node& node) const {
  const auto found = functions.find({node.domain, node.type, node.overload});
  return found == functions.end() ? nullptr : found->second;
}

Scope::Scope(Translation& translation, ir::Builder& builder, const proto::Opsets& opsets, const Attributes& arguments)
    : translation_(translation), builder_(builder), opsets_(opsets), arguments_(arguments) {}

Scope::Scope(Scope& parent, ops::Body* body, ops::OptionalValue turn)
    : translation_(parent.translation_),
      builder_(body != nullptr ? body->builder() : parent.builder_),
      opsets_(parent.opsets_),
      arguments_(parent.arguments_),
      parent_(&parent),
      depth_(parent.depth_ + 1),
      turn_(turn),
      body_(body) {}

void Scope::define(std::string_view name, Item item) {
  initializers_.erase(name);
  if (!name.empty() && !items_.emplace(name, std::move(item)).second) reject("the name '{}' is defined twice", name);
}

void Scope::define_initializers(const proto::Graph& graph) {
  for (const proto::Tensor& tensor : graph.initializers) initializers_[tensor.name] = &tensor;
}

bool Scope::has(std::string_view name) const { return items_.contains(name) || initializers_.contains(name); }

const proto::Tensor* Scope::initializer(std::string_view name) const {
  if (const auto found = initializers_.find(name); found != initializers_.end()) return found->second;
  return !has(name) && parent_ != nullptr && !is_function_ ? parent_->initializer(name) : nullptr;
}

/// Weights of 4 bits are read as bytes, which other operators could tell.
void Scope::check_narrow_inputs(const proto::Node& node) const {
  for (const std::string_view name : node.inputs) {
    const proto::Tensor* tensor = initializer(name);
    if (tensor != nullptr && has_four_bits(tensor->type) && node.type != "DequantizeLinear") to_dtype(tensor->type);
  }
}

Item Scope::find(std::string_view name) {
  if (name.empty()) return {};
  if (const auto found = items_.find(name); found != items_.end()) return found->second;
  if (const auto found = initializers_.find(name); found != initializers_.end()) {
    return items_[name] = translation_.tensors.load(builder_, *found->second);
  }
  if (parent_ == nullptr || is_function_)
    reject("'{}' is not an input, an initializer or the output of an earlier node", name);
  Item item = parent_->find(name);
  if (body_ != nullptr) return with_each_tensor(std::move(item), [&](ops::Value x) { return body_->capture(x); });
  return is_inlined_ ? with_each_tensor(std::move(item), ops::inlined_capture) : item;
}

std::optional<Expr> Scope::outermost(const Expr& size) const {
  const std::optional<Expr> outer = body_ != nullptr ? body_->outside(size) : size;
  return outer && parent_ != nullptr ? parent_->outermost(*outer) : outer;
}

bool Scope::decide(const Expr& condition, const std::string& otherwise) {
  if (const std::optional<std::int64_t> known = condition.constant()) return *known != 0;
  const bool holds = translation_.questions->ask(condition, outermost(condition));
  builder_.require_nonnegative(holds ? condition - 1 : -condition, otherwise);
  return holds;
}

ops::Generator Scope::outer_generator() {
  if (parent_ != nullptr) {
    const ops::Generator outer = parent_->generator();
    return body_ != nullptr ? ops::Generator{body_->capture(outer.seeds), body_->capture(outer.stream)} : outer;
  }
  if (!seeds_ && translation_.takes_seeds) {
    const Expr count = builder_.new_symbol("seeds", {1, kMostSeeds});
    seeds_.emplace(builder_, builder_.input(std::string(ir::kSeeds), DType::u64, {count}));
  }
  return {seeds_.value_or(ops::full(builder_, DType::u64, {1}, 0)), ops::full(builder_, DType::u64, {}, 0)};
}

/// Nodes with graphs of their own count too, as those may hold random ones.
std::int64_t Scope::number_among_random_nodes() {
  if (random_nodes_.empty()) {
    for (const std::size_t position : proto::order_from_outputs(*nodes_, outputs_)) {
      const proto::Node& node = (*nodes_)[position];
      const auto may_be_graph = [](const proto::Attribute& a) { return a.graph || !a.reference.empty(); };
      if (is_random(node) || translation_.function_of(node) != nullptr ||
          std::ranges::any_of(node.attributes, may_be_graph))
        random_nodes_.emplace(&node, std::ssize(random_nodes_));
    }
  }
  return random_nodes_.at(current_);
}

ops::Generator Scope::generator() {
  ops::Generator generator = outer_generator();
  if (turn_) generator.stream = substream(generator.stream, *turn_);
  if (current_ != nullptr) generator.stream = substream(generator.stream, number_among_random_nodes());
  return generator;
}

void Scope::translate(const std::vector<proto::Node>& nodes, const proto::Names& outputs) {
  nodes_ = &nodes;
  outputs_ = outputs;
  if (nodes.empty()) ++translation_.expanded_nodes;
  for (const proto::Node& node : nodes) translation_.expanded_nodes += weight_of(node);
  kExpandedNodeLimit.check(translation_.expanded_nodes);
  kNestingLimit.check(depth_);
  const bool inherited_fp32 = builder_.keeps_fp32();
  for (const proto::Node& node : nodes) {
    current_ = &node;
    const ir::Origin origin{name_of(node), valid_utf8(node.type)};
    builder_.begin_origin(origin, translation_.fp32.keeps(origin) || inherited_fp32);
    try {
      check_narrow_inputs(node);
      translate(node);
    } catch (Error& error) {
      rethrow_at(format("node '{}' ({})", origin.name, origin.type), error);
    }
  }
  builder_.keep_fp32(inherited_fp32);
}

Items Scope::run(const proto::Graph& graph, const Items& inputs) {
  if (graph.inputs.size() != inputs.size())
    reject("a subgraph takes {} inputs, but gets {}", graph.inputs.size(), inputs.size());
  define_initializers(graph);
  for (std::size_t i = 0; i < inputs.size(); ++i) define(graph.inputs[i].name, inputs[i]);
  translate(graph.nodes, names_of(graph.outputs));
  Items outputs;
  for (const proto::ValueInfo& output : graph.outputs) outputs.push_back(find(output.name));
  return outputs;
}

Items Scope::run_inlined(const proto::Graph& graph, const Items& inputs, ops::OptionalValue turn) {
  Scope inside(*this, nullptr, turn);
  inside.is_inlined_ = true;
  return inside.run(graph, inputs);
}

Attributes Scope::attributes_of(const proto::Node& node) const {
  Attributes attributes;
  for (const proto::Attribute& attribute : node.attributes) {
    if (attribute.reference.empty()) {
      attributes[attribute.name] = &attribute;
    } else if (const auto argument = arguments_.find(attribute.reference); argument != arguments_.end()) {
      attributes[attribute.name] = argument->second;
    }
  }
  return attributes;
}

void Scope::translate(const proto::Node& node) {
  Items inputs;
  for (const std::string_view name : node.inputs) inputs.push_back(find(name));
  Items outputs;
  if (const auto plugin = plugin_of(translation_, node)) {
    outputs = call_plugin(*plugin, *this, std::move(inputs), attributes_of(node));
  } else if (const proto::Function* function = translation_.function_of(node)) {
    outputs = call(*function, inputs, attributes_of(node));
  } else {
    const auto opset = opsets_.find(node.domain);
    if (opset == opsets_.end() && node.domain.empty())
      translation_.notes.insert("the model imports no opset of the default domain, so it is read as the newest");
    std::vector<ir::Id> operands;
    for (const Item& input : inputs) {
      if (const auto* value = std::get_if<ops::Value>(&input)) operands.push_back(value->id());
    }
    const Call call(*this, node, opset != opsets_.end() ? opset->second : kNewestOpset, std::move(inputs),
                    attributes_of(node));
    outputs = operators().find(node.domain, node.type)->translate(call);
    call.expect_attributes_read();
    call.expect_inputs_read();
    for (Item& output : outputs) mark_if_idle(node, operands, output);
  }
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i].empty()) continue;
    if (i >= outputs.size())
      fail("its output {}, '{}', is not supported. Use a file of this model that is meant for inference.", i,
           node.outputs[i]);
    if (auto* value = std::get_if<ops::Value>(&outputs[i])) *value = fold_sizes(*value);
    define(node.outputs[i], std::move(outputs[i]));
  }
}

Items Scope::call(const proto::Function& function, const Items& inputs, Attributes arguments) {
  if (inputs.size() > function.inputs.size())
    reject("the function takes {} inputs, but gets {}", function.inputs.size(), inputs.size());
  for (const proto::Attribute& attribute : function.defaults) arguments.emplace(attribute.name, &attribute);
  proto::Opsets opsets = function.opsets;
  opsets.insert(opsets_.begin(), opsets_.end());
  Scope inside(translation_, builder_, opsets, arguments);
  inside.parent_ = this;
  inside.is_function_ = true;
  inside.depth_ = depth_ + 1;
  for (std::size_t i = 0; i < function.inputs.size(); ++i)
    inside.define(function.inputs[i], i < inputs.size() ? inputs[i] : Item());
  inside.translate(function.nodes, function.outputs);
  Items outputs;
  for (const std::string_view name : function.outputs) outputs.push_back(inside.find(name));
  return outputs;
}

}  // namespace isobit::onnx
