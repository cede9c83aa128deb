#include "mxnet/reader.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/text.hpp"
#include "base/thread_pool.hpp"
#include "mxnet/inputs.hpp"
#include "mxnet/operators.hpp"

namespace isobit::mxnet {
namespace {

/// Brings the files of early releases to today's form, as MXNet does when it loads them.
void upgrade(Symbol& symbol) {
  static const std::map<std::string_view, std::string_view> kRenamed{
      {"BatchNorm_v1", "BatchNorm"}, {"Convolution_v1", "Convolution"}, {"Pooling_v1", "Pooling"},
      {"ElementWiseSum", "add_n"},   {"Softmax", "SoftmaxOutput"},      {"_Plus", "elemwise_add"},
      {"_Minus", "elemwise_sub"},    {"_Mul", "elemwise_mul"},          {"_Div", "elemwise_div"},
      {"_plus", "elemwise_add"},     {"_sub", "elemwise_sub"},          {"_mul", "elemwise_mul"},
      {"_div", "elemwise_div"},      {"_PlusScalar", "_plus_scalar"},   {"_MinusScalar", "_minus_scalar"},
      {"_MulScalar", "_mul_scalar"}, {"_DivScalar", "_div_scalar"}};
  for (std::size_t id = 0; id < symbol.nodes.size(); ++id) {
    if (const auto renamed = kRenamed.find(symbol.nodes[id].op); renamed != kRenamed.end())
      symbol.nodes[id].op = renamed->second;
    if (symbol.nodes[id].op != "BatchNorm" || symbol.nodes[id].inputs.size() != 3) continue;
    // A variable is made when it is first used, so it may stand after its reader.
    for (const char* statistic : {"_moving_mean", "_moving_var"}) {
      symbol.nodes[id].inputs.push_back({symbol.nodes.size(), 0});
      symbol.nodes.push_back({"null", symbol.nodes[id].name + statistic, {}, {}});
    }
  }
}

void expect_known_operators(const Symbol& symbol) {
  std::map<std::string_view, std::string_view> unknown;
  for (const Node& node : symbol.nodes) {
    if (!node.is_variable() && !operators().contains(node.op)) unknown.emplace(node.op, node.name);
  }
  if (unknown.empty()) return;
  fail(
      "the model has operators that isobit does not support: {}. Cut the symbol before them with get_internals(), or "
      "export it as ONNX; docs/mxnet.md lists the supported ones.",
      join(unknown, ", ", [](const auto& entry) { return format("{} (node '{}')", entry.first, entry.second); }));
}

/// A weight that the file lacks would otherwise become an input of the engine.
void expect_weights(const Symbol& symbol, const Weights& weights, const ir::ReadOptions& options) {
  for (const Node& node : symbol.nodes) {
    const Role role = node.is_variable() ? Role::other : operators().at(node.op).role;
    if (role != Role::layer && role != Role::per_channel) continue;
    for (std::size_t position = 1; position < node.inputs.size(); ++position) {
      const Node& operand = symbol.nodes[node.inputs[position].node];
      if (!operand.is_variable() || weights.contains(operand.name) || options.rank_of(operand.name)) continue;
      fail(
          "there is no weight '{}' for the node '{}' ({}). Put NAME-0000.params beside NAME-symbol.json, both written "
          "by export() or save_checkpoint().",
          operand.name, node.name, node.op);
    }
  }
}

class Translation {
 public:
  Translation(const Symbol& symbol, const Weights& weights, const ir::ReadOptions& options)
      : symbol_(symbol),
        weights_(weights),
        options_(options),
        hints_(infer_inputs(symbol, weights)),
        results_(symbol.nodes.size()) {}

  ir::Model finish() && {
    ir::Fp32Choice fp32(options_.keep_fp32);
    for (std::size_t id = 0; id < symbol_.nodes.size(); ++id) {
      const Node& node = symbol_.nodes[id];
      if (node.is_variable()) continue;
      const ir::Origin origin{node.name, node.op};
      builder_.begin_origin(origin, fp32.keeps(origin));
      try {
        results_[id] = operators().at(node.op).translate(Call(node, [this](Entry entry) { return find(entry); }));
      } catch (Error& error) {
        rethrow_at(format("node '{}' ({})", node.name, node.op), error);
      }
    }
    fp32.expect_all_matched();
    add_outputs();
    return {std::move(builder_).finish(), symbol_.heads.size()};
  }

 private:
  Value find(Entry entry) {
    const Node& node = symbol_.nodes[entry.node];
    Values& results = results_[entry.node];
    if (node.is_variable() && results.empty()) {
      // MXNet binds variables by name.
      if (!variables_.contains(node.name)) variables_.emplace(node.name, make_variable(node.name, hints_[entry.node]));
      results = {variables_.at(node.name)};
    }
    if (entry.output >= results.size())
      fail("output {} of '{}' is not supported. Export the model for inference, without it.", entry.output, node.name);
    return results[entry.output];
  }

  Value make_variable(const std::string& name, InputHint hint) {
    if (const auto weight = weights_.find(name); weight != weights_.end())
      return {builder_, builder_.constant(weight->second.load())};
    const auto rank = options_.rank_of(name);
    if (rank && (!hint.shape || hint.shape->size() != *rank)) hint.shape = Ints(*rank, -1);
    if (!hint.shape) fail("the symbol does not tell how many axes the input '{}' has. Give its shape in shapes.", name);
    Shape shape;
    for (const std::int64_t size : *hint.shape)
      shape.push_back(size >= 0 ? Expr(size) : builder_.new_symbol(format("{}[{}]", name, shape.size())));
    return {builder_, builder_.input(name, hint.dtype.value_or(DType::f32), shape)};
  }

  /// As Symbol.list_outputs() gives it.
  [[nodiscard]] std::string name_of(Entry entry) const {
    const Node& node = symbol_.nodes[entry.node];
    if (node.is_variable()) return node.name;
    return node.op == "SliceChannel" ? format("{}_output{}", node.name, entry.output) : node.name + "_output";
  }

  void add_outputs() {
    std::map<std::string, ir::Id, std::less<>> ids;
    std::map<std::string, int> uses;
    // MXNet lets two nodes have one name.
    const auto add = [&](Entry entry) {
      std::string name = name_of(entry);
      for (const std::string base = name; ids.contains(name);) name = format("{}_{}", base, ++uses[base]);
      return std::string_view(ids.emplace(name, find(entry).id()).first->first);
    };
    ir::TensorNames names;
    names.find = [&](std::string_view name) {
      const auto found = ids.find(name);
      return found == ids.end() ? std::nullopt : std::optional(found->second);
    };
    std::set<std::pair<std::size_t, std::size_t>> heads;
    for (const Entry head : symbol_.heads) {
      names.outputs.push_back(add(head));
      builder_.output(std::string(names.outputs.back()), find(head).id());
      heads.emplace(head.node, head.output);
    }
    if (options_.outputs.empty() && !options_.all_outputs) return;
    for (std::size_t id = 0; id < symbol_.nodes.size(); ++id) {
      for (std::size_t output = 0; !symbol_.nodes[id].is_variable() && output < results_[id].size(); ++output) {
        if (!heads.contains({id, output})) names.produced.push_back(add({id, output}));
      }
    }
    ir::add_extra_outputs(builder_, names, options_);
  }

  const Symbol& symbol_;
  const Weights& weights_;
  const ir::ReadOptions& options_;
  std::vector<InputHint> hints_;
  ir::Builder builder_;
  std::vector<Values> results_;
  std::map<std::string_view, Value> variables_;
};

}  // namespace

ir::Model read(std::string_view json, std::string_view params, const ir::ReadOptions& options) {
  const IeeeMode ieee;
  try {
    Symbol symbol = parse_symbol(json);
    upgrade(symbol);
    expect_known_operators(symbol);
    const Weights weights = params.empty() ? Weights() : parse_weights(params);
    expect_weights(symbol, weights, options);
    return Translation(symbol, weights, options).finish();
  } catch (const Rejection& error) {
    fail("{}. Check the input shapes, and that MXNet can load this symbol with these weights.", error.what());
  }
}

}  // namespace isobit::mxnet
