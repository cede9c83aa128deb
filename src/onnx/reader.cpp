#include "onnx/reader.hpp"

#include <set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/thread_pool.hpp"
#include "onnx/custom.hpp"
#include "onnx/operators.hpp"

namespace isobit::onnx {
namespace {

/// Finds the operators that a graph uses, in its subgraphs and functions too, and that the table lacks.
class UnknownOperators {
 public:
  UnknownOperators(const Translation& translation, const proto::Graph& graph) {
    for (std::vector<const std::vector<proto::Node>*> pending{&graph.nodes}; !pending.empty();) {
      const std::vector<proto::Node>& nodes = *pending.back();
      pending.pop_back();
      const auto visit_graphs = [&](const std::vector<proto::Attribute>& attributes) {
        for (const proto::Attribute& attribute : attributes) {
          if (attribute.graph) pending.push_back(&attribute.graph->nodes);
        }
      };
      for (const proto::Node& node : nodes) {
        if (plugin_of(translation, node)) continue;
        visit_graphs(node.attributes);
        const proto::Function* function = translation.function_of(node);
        if (function == nullptr) {
          check(node);
        } else if (visited_.insert(function).second) {
          pending.push_back(&function->nodes);
          visit_graphs(function->defaults);
        }
      }
    }
  }

  void expect_none() const {
    if (found_.empty()) return;
    fail(
        "the model has operators that isobit does not support: {}. Export it without them, define them as functions "
        "in the model, or pass plugins for them; docs/operators.md lists the supported ones.",
        join(found_, ", ", [](const auto& entry) { return entry.first + entry.second; }));
  }

 private:
  void check(const proto::Node& node) {
    if (operators().find(node.domain, node.type) != nullptr) return;
    const std::string_view name = node.name.empty() && !node.outputs.empty() ? node.outputs[0] : node.name;
    const std::string_view reason = reason_for_refusal(node.domain, node.type);
    found_.emplace(qualified_name(node.domain, node.type),
                   format(" (node '{}'{}{})", name, reason.empty() ? "" : ": ", reason));
  }

  std::set<const proto::Function*> visited_;
  std::map<std::string, std::string> found_;
};

void define_inputs(Scope& scope, const proto::Graph& graph) {
  ir::Builder& builder = scope.builder();
  std::map<std::string_view, Expr> named;
  const auto size_of = [&](const proto::Dimension& dimension, const std::string& own_name) -> Expr {
    if (dimension.size >= 0) return ops::in_range(dimension.size, 0, kLargestSize, "a dimension");
    if (dimension.name.empty() || dimension.name == "?" || dimension.name == "None")
      return builder.new_symbol(own_name);
    if (!named.contains(dimension.name)) named[dimension.name] = builder.new_symbol(valid_utf8(dimension.name));
    return named[dimension.name];
  };
  for (const proto::ValueInfo& input : graph.inputs) {
    if (scope.has(input.name)) continue;
    const std::string name = valid_utf8(input.name);
    try {
      if (!input.is_tensor) fail("it is not a tensor. Export the model with tensors as inputs.");
      const DType dtype = to_dtype(input.type);
      if (!input.shape) fail("its rank is unknown. Give it a shape in the model; the sizes may be names.");
      Shape shape;
      for (const proto::Dimension& dimension : *input.shape)
        shape.push_back(size_of(dimension, format("{}[{}]", name, shape.size())));
      scope.define(input.name, Value(builder, builder.input(name, dtype, shape)));
    } catch (Error& error) {
      rethrow_at(format("input '{}'", name), error);
    }
  }
}

[[noreturn]] void refuse_output(std::string_view name) {
  fail("the output '{}' is not a tensor. Export the model with tensors as outputs.", name);
}

void add_outputs(Scope& scope, const proto::Graph& graph, const ir::ReadOptions& options) {
  ir::TensorNames names;
  names.find = [&](std::string_view name) -> std::optional<ir::Id> {
    const Item item = scope.has(name) ? scope.find(name) : Item();
    if (const auto* value = std::get_if<Value>(&item)) return value->id();
    return std::nullopt;
  };
  for (const proto::ValueInfo& output : graph.outputs) {
    const Item item = scope.find(output.name);
    if (!std::holds_alternative<Value>(item)) refuse_output(output.name);
    scope.builder().output(valid_utf8(output.name), std::get<Value>(item).id());
    names.outputs.push_back(output.name);
  }
  for (const proto::Node& node : graph.nodes)
    names.produced.insert(names.produced.end(), node.outputs.begin(), node.outputs.end());
  ir::add_extra_outputs(scope.builder(), names, options);
}

ir::Model translate(const proto::Model& model, const ir::ReadOptions& options) {
  Translation translation(model, options);
  UnknownOperators(translation, model.graph).expect_none();
  if (const auto opset = model.opsets.find(""); opset != model.opsets.end() && opset->second > kNewestOpset) {
    translation.notes.insert(
        format("the model's opset {} is read as opset {}, the newest that isobit knows", opset->second, kNewestOpset));
  }

  for (const proto::ValueInfo& output : model.graph.outputs) {
    if (!output.is_tensor) refuse_output(output.name);
  }

  ir::Builder builder;
  builder.check_indices(options.check_indices);
  const Attributes no_arguments;
  Scope scope(translation, builder, model.opsets, no_arguments);
  scope.define_initializers(model.graph);
  define_inputs(scope, model.graph);
  scope.translate(model.graph.nodes);
  add_outputs(scope, model.graph, options);
  translation.fp32.expect_all_matched();
  return {std::move(builder).finish(),
          model.graph.outputs.size(),
          {translation.notes.begin(), translation.notes.end()},
          !translation.tensors.used_files()};
}

}  // namespace

ir::Model read(std::string_view bytes, const ir::ReadOptions& options) {
  const IeeeMode ieee;
  try {
    return translate(proto::parse(bytes), options);
  } catch (const Rejection& error) {
    fail("{}. Check the model with onnx.checker, or export it again.", valid_utf8(error.what()));
  } catch (Error& error) {
    error = Error(valid_utf8(error.what()));
    throw;
  }
}

}  // namespace isobit::onnx
