#include "onnx/custom.hpp"

#include "base/text.hpp"
#include "ir/plugin.hpp"

namespace isobit::onnx {
namespace {

template <class Value, class List>
ir::Attribute one_or_all(const List& list, bool is_list) {
  if (!is_list && list.size() == 1) return Value(list[0]);
  return std::vector<Value>(list.begin(), list.end());
}

ir::Attribute value_of(const proto::Attribute& attribute, Scope& scope) {
  if (attribute.tensor) {
    const Value tensor = scope.translation().tensors.load(scope.builder(), *attribute.tensor);
    if (std::optional<Tensor> dense = evaluate_constant(tensor)) return *dense;
  }
  if (!attribute.reals.empty()) return one_or_all<double>(attribute.reals, attribute.is_list);
  if (!attribute.strings.empty()) return one_or_all<std::string>(attribute.strings, attribute.is_list);
  if (!attribute.integers.empty() || attribute.is_list)
    return one_or_all<std::int64_t>(attribute.integers, attribute.is_list);
  fail("a plugin cannot take the attribute '{}'. Plugins take numbers, strings or one dense tensor.", attribute.name);
}

}  // namespace

std::shared_ptr<const Plugin> plugin_of(const Translation& translation, const proto::Node& node) {
  if (translation.plugins.empty()) return nullptr;
  return find_plugin(translation.plugins, format("{}::{}", node.domain, node.type));
}

Items call_plugin(const Plugin& plugin, Scope& scope, Items inputs, const Attributes& attributes) {
  while (!inputs.empty() && std::holds_alternative<std::monostate>(inputs.back())) inputs.pop_back();
  std::vector<ir::Id> arguments;
  std::vector<ir::TensorType> types;
  for (const Item& input : inputs) {
    if (std::holds_alternative<std::monostate>(input))
      fail("a plugin's node may leave out only its last inputs. Put an empty tensor in the gap.");
    const Value value = as_tensor(input);
    arguments.push_back(value.id());
    types.push_back({value.dtype(), value.shape()});
  }
  ir::PluginCall call{plugin.name(), plugin.version()};
  for (const auto& [name, attribute] : attributes) call.attributes.emplace(name, value_of(*attribute, scope));
  const std::vector<ir::TensorType> results = plugin.results(types, call.attributes);
  if (results.empty()) fail("its plugin declares no output. Correct the plugin.");
  Items outputs;
  for (const ir::Id id : scope.builder().plugin(std::move(call), std::move(arguments), results))
    outputs.emplace_back(Value(scope.builder(), id));
  return outputs;
}

}  // namespace isobit::onnx
