// Follows an ensemble's error through a graph, on a sample of each tensor, to find where it comes from.
#pragma once

#include <vector>

#include "ir/graph.hpp"
#include "reference/array.hpp"

namespace isobit::check {

/// A node of the model that rounding errors in the outputs come from.
struct Contribution {
  int origin;
  /// Its share of the outputs' squared error. That of a cancellation includes the errors of its operands.
  double share;
  /// If it subtracts nearly equal values: how many times smaller its result is than they are. Otherwise 0.
  double cancellation = 0;
  /// The nodes that would have to be more precise for that share to go.
  std::vector<int> sources{};
};

class Trace {
 public:
  /// One run's squared errors in each node's sample: in all, and from the node's own rounding.
  struct Errors {
    std::vector<double> total, own;
  };

  explicit Trace(const ir::Graph& graph) : graph_(graph), truth_(graph.nodes.size()), sums_(no_errors()) {}

  static std::vector<double> sample(const reference::Array& x);
  [[nodiscard]] Errors no_errors() const;

  void set_truth(ir::Id id, const reference::Array& x) { truth_[id] = sample(x); }
  /// Records a node's value after its own rounding, given its sample before.
  void measure(ir::Id id, const std::vector<double>& before, const reference::Array& after, Errors& errors) const;
  void add(const Errors& errors);

  /// Relative L2 errors: the ensemble's, and that of some value of the tensor.
  [[nodiscard]] double expected_error(ir::Id id) const;
  [[nodiscard]] double error_of(ir::Id id, const reference::Array& x) const;
  /// The largest first.
  [[nodiscard]] std::vector<Contribution> contributions(const std::vector<ir::Id>& outputs) const;

 private:
  /// Means over the sample: of the squared truth, and of the squared error.
  [[nodiscard]] double power(ir::Id id) const;
  [[nodiscard]] double variance(ir::Id id) const { return sums_.total[id] / std::max(runs_, 1); }
  [[nodiscard]] double cancellation(ir::Id id) const;
  [[nodiscard]] std::vector<int> sources(ir::Id id) const;

  const ir::Graph& graph_;
  std::vector<std::vector<double>> truth_;
  Errors sums_;
  int runs_ = 0;
};

}  // namespace isobit::check
