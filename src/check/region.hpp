// A part of a graph, and its evaluation from tensors that are given.
#pragma once

#include <functional>
#include <set>

#include "reference/interpreter.hpp"

namespace isobit::check {

struct Region {
  std::vector<ir::Id> targets{};
  /// All that the targets need, in the graph's order, with the given tensors among them.
  std::vector<ir::Id> nodes{};
  std::set<ir::Id> given{};

  [[nodiscard]] bool any_computed(const std::function<bool(ir::Id)>& test) const;
};

/// What `targets` depend on, back to the graph's inputs and the tensors that are given. It includes the nodes that
/// find those sizes that the interpreter does not know yet.
Region region_of(const reference::Interpreter& interpreter, std::vector<ir::Id> targets,
                 const std::function<bool(ir::Id)>& is_given);

/// Whether other values can change a size or a trip count, and so make a run fail where the truth's does not.
bool depends_on_data(const ir::Graph& graph);

/// The targets' values, dense. Throws if a given tensor does not have the shape that the interpreter expects.
reference::Arrays evaluate(reference::Interpreter& interpreter, const Region& region,
                           const std::function<reference::Array(ir::Id)>& given,
                           const reference::Interpreter::Step& step);

}  // namespace isobit::check
