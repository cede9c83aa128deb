// Decides which kernel computes each tensor.
//
// A product, an attention or a reduction starts a group, and so does any other tensor that has to be stored. A map
// joins the latest group that it depends on if it can be computed there element by element, or in a reduction
// from the same row. What neither starts nor joins a group is loose: each reader computes it again.
#pragma once

#include <optional>
#include <vector>

#include "schedule/bodies.hpp"
#include "schedule/indexing.hpp"
#include "schedule/plan.hpp"
#include "schedule/traits.hpp"

namespace isobit::schedule {

/// Writes `value`, seen at `index`, into the buffer of node `owner`, or else into output `port`.
struct Store {
  ir::Id value;
  Index index;
  Layout layout;
  ir::Id owner = -1;
  int port = -1;
  /// If not -1, `owner` is an update, and this has the row for each run along the last axis of `value`.
  ir::Id rows = -1;
};

struct Group {
  Kernel::Kind kind;
  ir::Id root;
  Shape extents;
  /// Of a reduction: the position in its input, and the conditions under which that is not padding.
  Index element{};
  std::vector<Expr> guards{};
  std::vector<Store> stores{};
  int members = 0;
  /// Otherwise it takes whole tensors, and nothing joins it.
  bool has_program = true;
};

struct Placement {
  /// The group that holds the tensor in registers, at `index`; or -1.
  int group = -1;
  Index index{};
  /// Its elements are in a buffer whether or not anything else asks for that.
  bool stored = false;
  /// It is one number, which programs hold themselves.
  bool is_literal = false;
  /// The latest group that it depends on.
  int ready = -1;
  /// Roughly the instructions that a reader spends on one element.
  std::int64_t cost = 1;
  /// The output of the graph into which a plugin or a counted loop writes it, or that it updates in place; or -1.
  int port = -1;
};

struct Fusion {
  /// In the order in which they run.
  std::vector<Group> groups;
  std::vector<Placement> placements;
};

/// With a seed, some maps that could join a group do not.
Fusion fuse(const ir::Graph& graph, Layouts<ir::Graph>& layouts, const Traits& traits, const Turns& turns,
            std::optional<std::uint64_t> seed);

}  // namespace isobit::schedule
