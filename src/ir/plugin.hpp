// Operators that isobit does not implement itself. docs/plugins.md says where the contract ends.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.hpp"
#include "isobit/isobit.hpp"

namespace isobit {
namespace ir {

/// An empty list is Ints. A tensor is on the host.
using Attribute =
    std::variant<std::int64_t, double, std::string, Ints, std::vector<double>, std::vector<std::string>, Tensor>;
using Attributes = std::map<std::string, Attribute>;

struct TensorType {
  DType dtype;
  Shape shape;
};

/// What a plugin node holds. The code is not part of a graph: an engine finds it by name and version.
struct PluginCall {
  std::string name, version;
  Attributes attributes{};
  /// Builder::plugin fills the rest. The results' sizes are the node's exprs.
  std::vector<DType> types{};
  Ints ranks{};
  /// Of all the members above, with the type and the exact bits of each attribute.
  Hash identity{};
};

/// The value of PluginCall::identity.
Hash identity_of(const PluginCall& call);

/// floordiv, for sizes that a plugin gives. Throws if the divisor cannot be positive.
Expr divided(const Expr& a, const Expr& b);

/// The calls of a graph and of its bodies, in the order of their nodes.
std::vector<std::shared_ptr<const PluginCall>> plugin_calls(const Graph& graph);

}  // namespace ir

class Plugin {
 public:
  /// Fills `outputs` from `inputs`, which it must not change. All are dense, row-major and in the engine's memory, and
  /// are valid only for work that is put on `stream` during the call. Several threads may call it at once.
  using Kernel = std::function<void(std::span<const Tensor> inputs, std::span<const Tensor> outputs, Stream stream)>;

  /// `name` is "domain::operator". `version` must change whenever the results do.
  Plugin(std::string name, std::string version) : name_(std::move(name)), version_(std::move(version)) {}
  virtual ~Plugin() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& version() const { return version_; }

  /// The results of a call. Only front ends that do not know them ask.
  [[nodiscard]] virtual std::vector<ir::TensorType> results(std::span<const ir::TensorType> inputs,
                                                            const ir::Attributes& attributes) const = 0;
  /// Called once for each node when an engine is built or loaded. The attributes and the plugin outlive the kernel.
  /// Empty if the plugin has no code for tensors in `memory`.
  [[nodiscard]] virtual Kernel prepare(const ir::Attributes& attributes, Memory memory) const = 0;

 private:
  std::string name_, version_;
};

/// Null if none has this name. Throws if two different ones have it.
std::shared_ptr<const Plugin> find_plugin(const Plugins& plugins, std::string_view name);

}  // namespace isobit
