#pragma once

#include <algorithm>
#include <vector>

#include "ir/graph.hpp"

namespace isobit::canonical {

/// Answers whether a tensor depends on no input's values, for a graph that may still be growing.
///
/// Such a tensor is a constant if the model fixes its sizes, and is computed in each run if not. A rule that may
/// change bits asks this, never whether a tensor is a constant. A copy is the edge of an inlined body, and so counts as
/// an input.
class InputFree {
 public:
  template <class Nodes>
  bool contains(const Nodes& nodes, ir::Id id) {
    for (auto next = static_cast<ir::Id>(known_.size()); next <= id; ++next) {
      const ir::Node& node = nodes[next];
      known_.push_back(
          node.op != ir::Op::input && node.op != ir::Op::copy && !ir::has_results(node.op) &&
          std::ranges::all_of(node.inputs, [&](ir::Id input) { return static_cast<bool>(known_[input]); }));
    }
    return known_[id];
  }

 private:
  std::vector<bool> known_;
};

}  // namespace isobit::canonical
