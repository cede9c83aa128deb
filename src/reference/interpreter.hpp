// A plain interpreter of the IR. It shares no kernel with the back ends, so that it can judge them.
#pragma once

#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "ir/graph.hpp"
#include "reference/array.hpp"

namespace isobit::reference {

/// Every float operation is computed in float64. `to_type` then rounds each node's result to the node's type.
/// `none` never rounds, not even in a cast, and returns every float output as float64.
enum class Rounding { none, to_type };

/// Runs a graph on host tensors, given in the order of its inputs. A float input may have any float type.
/// Throws if the inputs do not fit the graph or break one of its requirements.
std::vector<Tensor> run(const ir::Graph& graph, std::span<const Tensor> inputs, Rounding rounding = Rounding::none);

/// One run of one graph, for a caller that takes it node by node. A copy goes on from the same sizes.
class Interpreter {
 public:
  /// Stands in for `compute` in `run` and in the bodies of control nodes.
  using Step = std::function<Array(Interpreter&, ir::Id, const Arrays& operands)>;

  explicit Interpreter(const ir::Graph& graph, Rounding rounding = Rounding::none, Step step = {});

  [[nodiscard]] const ir::Graph& graph() const { return *graph_; }
  void set_step(Step step) { step_ = std::move(step); }

  Arrays run(const Arrays& inputs) &&;

  /// Takes the sizes of the inputs. Throws if they do not fit the graph.
  void bind(const Arrays& inputs);
  /// The unrounded value of a node that is no input. The nodes that define its sizes must have been computed.
  Array compute(ir::Id id, const Arrays& in);

  [[nodiscard]] bool knows(std::int64_t symbol) const { return known_[symbol]; }
  [[nodiscard]] Ints shape_of(ir::Id id) const { return isobit::evaluate(graph()[id].shape, symbols_); }
  /// Lets a node that finds sizes be computed again, and find others.
  void forget_sizes(ir::Id id);

 private:
  /// Gives the symbols in `shape` their values. False if the sizes contradict it.
  bool define(const Shape& shape, const Ints& sizes);
  void bind(const ir::Port& port, const Array& value);
  void check_requirements();
  void measure(const ir::Node& node, std::int64_t value);
  [[nodiscard]] Arrays loop(const ir::Node& node, Arrays arguments) const;
  Arrays control(const ir::Node& node, Arrays arguments);

  const ir::Graph* graph_;
  Rounding rounding_;
  Step step_;
  Ints symbols_;
  std::vector<bool> known_;
  std::vector<const ir::Requirement*> unchecked_;
  std::unordered_map<ir::Id, Arrays> results_;  // of control nodes
};

}  // namespace isobit::reference
