#include "ir/plugin.hpp"

#include "base/text.hpp"
#include "ir/builder.hpp"

namespace isobit {
namespace ir {
namespace {

/// Writes every length, so that no two calls give the same bytes.
class Description {
 public:
  template <class Number>
    requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  void add(Number number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void add(const std::string& text) {
    add<std::uint64_t>(text.size());
    bytes_ += text;
  }

  template <class Element>
  void add(const std::vector<Element>& list) {
    add<std::uint64_t>(list.size());
    for (const Element& element : list) add(element);
  }

  void add(const Tensor& tensor) {
    add(tensor.dtype);
    add(tensor.shape);
    add(hash_bytes(tensor.data, tensor.bytes()).hex());
  }

  [[nodiscard]] Hash hash() const { return hash_text(bytes_); }

 private:
  std::string bytes_;
};

}  // namespace

Hash identity_of(const PluginCall& call) {
  Description description;
  description.add(call.name);
  description.add(call.version);
  description.add(call.types);
  description.add(call.ranks);
  for (const auto& [name, value] : call.attributes) {
    description.add(name);
    description.add<std::uint64_t>(value.index());
    std::visit([&](const auto& content) { description.add(content); }, value);
  }
  return description.hash();
}

Expr divided(const Expr& a, const Expr& b) {
  if (b.bounds().high <= 0 || !b.is_nonnegative())
    fail("a plugin divided a size by {}, which is not surely positive. Correct the plugin.", isobit::to_string(b));
  return floordiv(a, b);
}

std::vector<std::shared_ptr<const PluginCall>> plugin_calls(const Graph& graph) {
  std::vector<std::shared_ptr<const PluginCall>> calls;
  for (const Node& node : graph.nodes) {
    if (node.plugin) calls.push_back(node.plugin);
    for (const auto& body : node.bodies) {
      for (auto& call : plugin_calls(*body)) calls.push_back(std::move(call));
    }
  }
  return calls;
}

std::vector<Id> Builder::plugin(PluginCall call, std::vector<Id> arguments, const std::vector<TensorType>& results) {
  Node node{.op = Op::plugin, .inputs = std::move(arguments)};
  call.types.clear();
  call.ranks.clear();
  for (const TensorType& result : results) {
    call.types.push_back(result.dtype);
    call.ranks.push_back(std::ssize(result.shape));
    node.exprs.insert(node.exprs.end(), result.shape.begin(), result.shape.end());
  }
  call.identity = identity_of(call);
  node.plugin = std::make_shared<const PluginCall>(std::move(call));
  const Id id = add(std::move(node));
  std::vector<Id> ids;
  ids.reserve(results.size());
  for (const TensorType& result : results)
    ids.push_back(add({.op = Op::result,
                       .dtype = result.dtype,
                       .shape = result.shape,
                       .inputs = {id},
                       .attributes = attr::Position{std::ssize(ids)}}));
  return ids;
}

}  // namespace ir

std::shared_ptr<const Plugin> find_plugin(const Plugins& plugins, std::string_view name) {
  std::shared_ptr<const Plugin> found;
  for (const std::shared_ptr<const Plugin>& plugin : plugins) {
    if (!plugin) fail("plugins holds a null pointer. Remove it.");
    if (plugin->name() != name) continue;
    if (found && found != plugin) fail("two plugins are named '{}'. Pass only one of them.", name);
    found = plugin;
  }
  return found;
}

}  // namespace isobit
