// Translates the nodes of a graph or a function, and keeps the names that they define.
#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <variant>

#include "ir/model.hpp"
#include "onnx/proto.hpp"
#include "onnx/tensors.hpp"
#include "onnx/variants.hpp"
#include "ops/control.hpp"
#include "ops/ragged.hpp"
#include "ops/random.hpp"

namespace isobit::onnx {

/// A list of tensors. If its length is not known when the model is read, they all have one rank.
struct Sequence {
  /// In a loop's body: the identity of the carried sequence whose elements, which cannot be read, come first.
  const void* carried_as = nullptr;
  /// The next elements: along the first axis if they have one shape, and otherwise ragged. At most one of the two is
  /// set.
  ops::OptionalValue stacked{};
  std::optional<ops::Ragged> ragged{};
  /// The last elements.
  ops::Values tensors{};

  [[nodiscard]] bool is_list() const { return carried_as == nullptr && !stacked && !ragged; }
  /// Whether its elements may differ in shape.
  [[nodiscard]] bool is_ragged() const;
  /// All elements. These throw if the sequence does not have that form.
  [[nodiscard]] const ops::Values& as_list() const;
  [[nodiscard]] ops::Value as_stack() const;
  /// One that is ragged already keeps its leading axis.
  [[nodiscard]] ops::Ragged as_ragged(int leading = 0) const;
};

[[noreturn]] void refuse_reading_a_carried_sequence();

/// What a name stands for. An optional is its content, or nothing.
using Item = std::variant<std::monostate, ops::Value, Sequence>;
using Items = std::vector<Item>;

/// Throws unless the item is a tensor.
ops::Value as_tensor(const Item& item);
/// The item with `change` applied to its tensor, or to each one of its sequence.
Item with_each_tensor(Item item, const std::function<ops::Value(ops::Value)>& change);

using Attributes = std::map<std::string_view, const proto::Attribute*>;

proto::Names names_of(const std::vector<proto::ValueInfo>& values);

/// What all scopes of one model share.
struct Translation {
  Translation(const proto::Model& model, const ir::ReadOptions& options);

  /// The model's function that a node calls, or null.
  [[nodiscard]] const proto::Function* function_of(const proto::Node& node) const;

  TensorLoader tensors;
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, const proto::Function*> functions;
  ir::Fp32Choice fp32;
  std::vector<std::shared_ptr<const Plugin>> plugins;
  bool takes_seeds;
  /// Whether a branch that does not fit its operands fails the runs that take it, rather than the reading.
  bool allows_dead_branches = false;
  bool met_dead_branch = false;
  /// Whether a filter of open size gets its slow formula, rather than an error.
  bool allows_open_filters = false;
  bool met_open_filter = false;

  /// A model may be read several times. These belong to the current time.
  Questions* questions = nullptr;
  std::set<std::string> notes;
  /// Functions and loops can make a small file expand without end.
  double expanded_nodes = 0;

 private:
  /// What `nodes` will expand to if each subgraph is read once. `known` has the answers for functions.
  double count_expanded(const std::vector<proto::Node>& nodes, int level,
                        std::map<const proto::Function*, double>& known) const;
};

class Scope {
 public:
  /// Of the main graph.
  Scope(Translation& translation, ir::Builder& builder, const proto::Opsets& opsets, const Attributes& arguments);
  /// Of a subgraph. It is built into `body`, or inline if that is null. One that is repeated has the number of its
  /// `turn`.
  Scope(Scope& parent, ops::Body* body, ops::OptionalValue turn = {});

  [[nodiscard]] Translation& translation() const { return translation_; }
  [[nodiscard]] ir::Builder& builder() const { return builder_; }

  void define(std::string_view name, Item item);
  /// Weights are loaded when they are first used.
  void define_initializers(const proto::Graph& graph);
  [[nodiscard]] bool has(std::string_view name) const;
  /// Of this graph, or of one around it.
  [[nodiscard]] bool is_initializer(std::string_view name) const { return initializer(name) != nullptr; }
  Item find(std::string_view name);

  /// The value of a condition on sizes, 1 or 0, in the variant that is being read. A run that reaches this place with
  /// the other value fails, and says `otherwise`.
  bool decide(const Expr& condition, const std::string& otherwise);
  /// For the node that is being translated.
  ops::Generator generator();

  void translate(const std::vector<proto::Node>& nodes, const proto::Names& outputs);
  /// Translates a whole subgraph on these inputs.
  Items run(const proto::Graph& graph, const Items& inputs);
  /// Translates the body of a branch or a loop into this scope's own graph.
  Items run_inlined(const proto::Graph& graph, const Items& inputs, ops::OptionalValue turn = {});

 private:
  void translate(const proto::Node& node);
  [[nodiscard]] const proto::Tensor* initializer(std::string_view name) const;
  void check_narrow_inputs(const proto::Node& node) const;
  Items call(const proto::Function& function, const Items& inputs, Attributes arguments);
  [[nodiscard]] Attributes attributes_of(const proto::Node& node) const;
  [[nodiscard]] std::optional<Expr> outermost(const Expr& size) const;
  ops::Generator outer_generator();
  std::int64_t number_among_random_nodes();

  Translation& translation_;
  ir::Builder& builder_;
  const proto::Opsets& opsets_;
  const Attributes& arguments_;  // of the function that this scope is in
  /// The scope whose node holds or calls this one. A function does not see its names.
  Scope* parent_ = nullptr;
  bool is_function_ = false;
  int depth_ = 0;
  ops::OptionalValue turn_, seeds_;
  const std::vector<proto::Node>* nodes_ = nullptr;
  const proto::Node* current_ = nullptr;
  proto::Names outputs_;
  std::unordered_map<const proto::Node*, std::int64_t> random_nodes_;
  ops::Body* body_ = nullptr;
  bool is_inlined_ = false;
  std::unordered_map<std::string_view, Item> items_;
  std::unordered_map<std::string_view, const proto::Tensor*> initializers_;
};

}  // namespace isobit::onnx
