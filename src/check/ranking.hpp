// Indices that rank floats, as those of TopK and ArgMax do. Which of them rounding can give follows from the floats.
#pragma once

#include <map>
#include <optional>

#include "check/region.hpp"

namespace isobit::check {

/// Where a tensor of indices comes from.
struct Ranking {
  /// The floats, and the sort or the reduction that orders them.
  ir::Id keys, order;
  /// From `order` to the tensor. They only move its elements.
  std::vector<ir::Id> steps;
};

/// Nothing unless `region` computes `target` as such a tensor.
std::optional<Ranking> ranking_of(const ir::Graph& graph, const Region& region, ir::Id target);

/// Says whether one candidate's indices are in an order that the keys can have if each may move by its slack.
class RankTest {
 public:
  /// `interpreter` has computed the ranking. The arrays are dense, and `indices` has the shape of the truth's.
  RankTest(const Ranking& ranking, reference::Interpreter interpreter, reference::Array keys, std::vector<double> slack,
           reference::Array indices);

  /// Whether the candidate's element `i` can stand where the truth has `true_index`.
  bool allows(std::int64_t i, std::int64_t true_index);

 private:
  /// The keys that are ranked together, with the least and the most that each can be. Each list is sorted.
  struct Row {
    std::vector<double> keys, least, most;
    bool has_nan = false;
  };

  const Row& row_at(std::int64_t start);

  reference::Array keys_, indices_;
  std::vector<double> slack_;
  /// For each index, the position of its row's first key.
  reference::Array starts_;
  std::int64_t length_ = 1, stride_ = 1;
  std::map<std::int64_t, Row> rows_;
  /// How many indices name each key.
  std::vector<int> uses_;
};

}  // namespace isobit::check
