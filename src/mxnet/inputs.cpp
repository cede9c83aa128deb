#include "mxnet/inputs.hpp"

#include "mxnet/operators.hpp"

namespace isobit::mxnet {
namespace {

constexpr std::int64_t kOpen = -1;

/// The input whose shape a tensor still has.
struct Source {
  std::size_t variable;
  bool converted = false;
};

InputHint declared(const Node& variable) {
  const Attributes attributes(variable);
  InputHint hint;
  if (attributes.integer("__dtype__", -1) >= 0) hint.dtype = to_dtype(attributes.integer("__dtype__"));
  // MXNet lets a caller bind other sizes.
  if (const Ints shape = attributes.integers("__shape__"); !shape.empty()) hint.shape = Ints(shape.size(), kOpen);
  return hint;
}

/// The shape that an operator's first input has, or usually has.
std::optional<Ints> shape_read_by(const Node& node, const Weight* weight) {
  const Attributes attributes(node);
  const auto image = [&](std::int64_t channels) -> std::optional<Ints> {
    Ints shape(2 + attributes.integers("kernel").size(), kOpen);
    shape[1] = channels;
    return shape.size() > 2 ? std::optional(shape) : std::nullopt;
  };
  if (node.op == "Pooling") return image(kOpen);
  if (node.op == "Pad") return Ints(attributes.integers("pad_width").size() / 2, kOpen);
  if (node.op == "UpSampling" || node.op == "LRN") return Ints(4, kOpen);
  if (weight == nullptr || weight->shape.size() < 2) return std::nullopt;
  if (node.op == "Deconvolution") return image(weight->shape[0]);
  if (node.op == "FullyConnected") return Ints{kOpen, weight->shape[1]};
  if (node.op == "Embedding") return Ints{kOpen, kOpen};
  if (node.op != "Convolution") return std::nullopt;
  return image((Expr(weight->shape[1]) * ops::positive(attributes.integer("num_group", 1), "num_group"))
                   .constant()
                   .value_or(kOpen));
}

const Weight* first_weight(const Node& node, const Symbol& symbol, const Weights& weights) {
  if (node.inputs.size() < 2) return nullptr;
  const Node& operand = symbol.nodes[node.inputs[1].node];
  const auto found = weights.find(operand.name);
  return operand.is_variable() && found != weights.end() ? &found->second : nullptr;
}

void learn(InputHint& hint, const Node& reader, const Weight* weight, bool converted) {
  const std::optional<Ints> shape = shape_read_by(reader, weight);
  if (shape && (!hint.shape || hint.shape == Ints(shape->size(), kOpen))) hint.shape = shape;
  const bool shares_type = operators().at(reader.op).role == Role::layer && reader.op != "Embedding";
  if (!hint.dtype && !converted && shares_type && weight != nullptr) hint.dtype = weight->dtype;
}

}  // namespace

std::vector<InputHint> infer_inputs(const Symbol& symbol, const Weights& weights) {
  std::vector<InputHint> hints(symbol.nodes.size());
  std::vector<std::optional<Source>> sources(symbol.nodes.size());
  for (std::size_t id = 0; id < symbol.nodes.size(); ++id) {
    const Node& node = symbol.nodes[id];
    if (node.is_variable() && !weights.contains(node.name)) {
      hints[id] = declared(node);
      sources[id] = Source{id};
    }
    if (node.is_variable() || node.inputs.empty() || !sources[node.inputs[0].node]) continue;
    Source source = *sources[node.inputs[0].node];
    learn(hints[source.variable], node, first_weight(node, symbol, weights), source.converted);
    const Role role = operators().at(node.op).role;
    source.converted = source.converted || node.op == "Cast";
    if (role == Role::elementwise || role == Role::per_channel || node.op == "Cast" || node.op == "Flatten" ||
        node.op == "Pad" || node.op == "Pooling") {
      sources[id] = source;
    }
  }
  return hints;
}

}  // namespace isobit::mxnet
