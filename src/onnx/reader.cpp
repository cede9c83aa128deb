#include "onnx/reader.hpp"

#include <algorithm>
#include <iterator>
#include <set>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/thread_pool.hpp"
#include "ir/variants.hpp"
#include "onnx/custom.hpp"
#include "onnx/inputs.hpp"
#include "onnx/operators.hpp"
#include "ops/index_out_of_range.hpp"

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
        "the model has operators that isobit does not support: {}. Use a file of this model without them, such as one "
        "that was not optimised or quantised, or pass plugins for them; docs/operators.md lists the supported ones.",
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

[[noreturn]] void refuse_output(std::string_view name) {
  fail("the output '{}' is not a tensor. Use a file of this model whose outputs are tensors.", name);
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

std::int64_t count_host_steps(const std::vector<ir::Graph>& graphs) {
  std::int64_t count = 0;
  for (const ir::Graph& graph : graphs) count += std::ranges::count_if(graph.nodes, ir::is_on_host, &ir::Node::op);
  return count;
}

/// Most models are read once or twice. The weights are loaded only once.
class ModelReader {
 public:
  ModelReader(const proto::Model& model, const ir::ReadOptions& options)
      : model_(model), options_(options), translation_(model, options), inputs_(model.graph, options) {}

  ir::Model run() && {
    UnknownOperators(translation_, model_.graph).expect_none();
    for (const proto::ValueInfo& output : model_.graph.outputs) {
      if (!output.is_tensor) refuse_output(output.name);
    }
    std::vector<ir::Graph> graphs = read_by_any_means();
    translation_.fp32.expect_all_matched();
    if (const auto opset = model_.opsets.find(""); opset != model_.opsets.end() && opset->second > kNewestOpset) {
      notes_.insert(format("the model's opset {} is read as opset {}, the newest that isobit knows", opset->second,
                           kNewestOpset));
    }
    if (graphs.size() > 1)
      notes_.insert(format("the model's structure depends on sizes, so it is built in {} variants", graphs.size()));
    ir::Model model{std::move(graphs[0]),
                    model_.graph.outputs.size(),
                    {notes_.begin(), notes_.end()},
                    !translation_.tensors.used_files() && !follows_profiles_ && !inputs_.follows_profiles()};
    std::move(graphs.begin() + 1, graphs.end(), std::back_inserter(model.variants));
    return model;
  }

 private:
  /// Fixed sizes come before the formula for open filters, which is slower.
  std::vector<ir::Graph> read_by_any_means() {
    try {
      return read_as_open_as_possible();
    } catch (const Error&) {
      if (!translation_.met_open_filter || options_.narrows_floats) throw;
      translation_.allows_open_filters = follows_profiles_ = true;
      return read_as_open_as_possible();
    }
  }

  std::vector<ir::Graph> read_as_open_as_possible() {
    std::vector<ir::Graph> graphs;
    try {
      graphs = read_variants(inputs_.by_name(), {});
    } catch (const Error&) {
      const std::set<FixedSizes> all = inputs_.fixed_by_profiles();
      if (all.empty() || all.contains({})) throw;
      follows_profiles_ = true;
      for (const FixedSizes& fixed : all)
        std::ranges::move(read_variants(inputs_.by_name(), fixed), std::back_inserter(graphs));
      return graphs;
    }
    if (options_.outputs.empty() && !options_.all_outputs) return with_unrelated_axes_apart(std::move(graphs));
    if (inputs_.apart() == inputs_.by_name()) return graphs;
    // Extra outputs must not decide which axes are one, or they would change the fingerprint.
    adds_extra_outputs_ = false;
    with_unrelated_axes_apart(read_variants(inputs_.by_name(), {}));
    adds_extra_outputs_ = true;
    return groups_ ? read_variants(*groups_, {}) : graphs;
  }

  /// `named` stays if the other reading would be slower to run.
  std::vector<ir::Graph> with_unrelated_axes_apart(std::vector<ir::Graph> named) {
    if (inputs_.apart() == inputs_.by_name()) return named;
    try {
      const AxisGroups related = inputs_.related_in(read_variants(inputs_.apart(), {}));
      follows_profiles_ = follows_profiles_ || related != inputs_.by_name();
      const AxisGroups groups = inputs_.under_profiles(related);
      if (groups == inputs_.by_name()) return named;
      std::vector<ir::Graph> graphs = read_variants(groups, {});
      if (graphs.size() > named.size() || count_host_steps(graphs) > count_host_steps(named)) return named;
      groups_ = groups;
      return graphs;
    } catch (const Error&) {
      return named;  // The model needs its names.
    }
  }

  std::vector<ir::Graph> read_variants(const AxisGroups& groups, const FixedSizes& fixed) {
    const auto find = [&](bool allows_dead_branches) {
      translation_.allows_dead_branches = allows_dead_branches;
      translation_.met_dead_branch = false;
      return find_variants(inputs_.symbol_bounds(groups),
                           [&](Questions& questions) { return read_graph(groups, fixed, questions); });
    };
    try {
      return find(false);
    } catch (const Error&) {
      if (!translation_.met_dead_branch) throw;
      return find(true);
    }
  }

  ir::Graph read_graph(const AxisGroups& groups, const FixedSizes& fixed, Questions& questions) {
    translation_.questions = &questions;
    translation_.notes.clear();
    translation_.expanded_nodes = 0;
    ir::Builder builder;
    builder.check_indices(options_.check_indices);
    const Attributes no_arguments;
    Scope scope(translation_, builder, model_.opsets, no_arguments);
    scope.define_initializers(model_.graph);
    const std::vector<Expr> guards = inputs_.define(scope, groups, fixed);
    scope.translate(model_.graph.nodes, names_of(model_.graph.outputs));
    add_outputs(scope, model_.graph, adds_extra_outputs_ ? options_ : ir::ReadOptions{});
    notes_.merge(translation_.notes);
    follows_profiles_ = follows_profiles_ || !questions.asked().empty();
    ir::Graph graph = std::move(builder).finish();
    add_guards(graph, guards);
    return graph;
  }

  const proto::Model& model_;
  const ir::ReadOptions& options_;
  Translation translation_;
  Inputs inputs_;
  /// Which axes are one, if that is not what their names say.
  std::optional<AxisGroups> groups_;
  bool adds_extra_outputs_ = true;
  std::set<std::string> notes_;
  /// Whether other profiles might give other graphs.
  bool follows_profiles_ = false;
};

}  // namespace

ir::Model read(std::string_view bytes, const ir::ReadOptions& options, const PortEdits& edits) {
  const IeeeMode ieee;
  try {
    proto::Model parsed = proto::parse(bytes);
    edits.declare(parsed.graph);
    ir::ReadOptions own = options;
    for (ir::InputRanges& profile : own.profiles) edits.restore_names(profile);
    ir::Model model = ModelReader(parsed, own).run();
    for (ir::Graph* graph : ir::graphs_of(model)) edits.finish(*graph);
    return model;
  } catch (const ops::IndexOutOfRange& error) {
    fail("{}. Correct the index or the shapes, or build without check_indices.", valid_utf8(error.what()));
  } catch (const Rejection& error) {
    fail("{}. Check the model with onnx.checker, and download or export it again if it is damaged.",
         valid_utf8(error.what()));
  } catch (Error& error) {
    error = Error(valid_utf8(error.what()));
    throw;
  }
}

}  // namespace isobit::onnx
