// The table of operators. Each entry maps a node's inputs and attributes to functions of src/ops, as in inference.
#pragma once

#include <functional>
#include <variant>

#include "mxnet/attributes.hpp"
#include "ops/value.hpp"

namespace isobit::mxnet {

using ops::Fn;
using ops::Value;
using ops::Values;

/// A node that is being translated. An input that is never asked for, such as a label, is no input of the engine.
class Call : public Attributes {
 public:
  using Lookup = std::function<Value(Entry)>;
  Call(const Node& node, Lookup lookup) : Attributes(node), entries_(node.inputs), lookup_(std::move(lookup)) {}

  [[nodiscard]] Value input(std::size_t position = 0) const;
  [[nodiscard]] Values inputs() const;

 private:
  const std::vector<Entry>& entries_;
  Lookup lookup_;
};

/// What an operator tells about its operands, which a symbol leaves without shapes or types.
enum class Role : std::uint8_t {
  other,
  elementwise,  // the result has the shape and the type of the first input
  per_channel,  // the same, and the other inputs are weights
  layer,        // the inputs after the first are weights
};

struct Operator {
  std::variant<Value (*)(const Call&), Values (*)(const Call&)> function;
  Role role = Role::other;

  [[nodiscard]] Values translate(const Call& call) const;
};

using OperatorTable = std::map<std::string_view, Operator>;

const OperatorTable& operators();

// One for each file in operators/.
OperatorTable elementwise_operators();
OperatorTable layer_operators();
OperatorTable layout_operators();

}  // namespace isobit::mxnet
