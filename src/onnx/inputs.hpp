// A model's inputs, and which of their open axes share a size.
//
// Exporters give one name to axes that differ, and ONNX Runtime ignores names. But kernels are simpler where sizes are
// known to be equal. So a name stands for one size, except where the graph or the shape profiles show otherwise.
#pragma once

#include "onnx/scope.hpp"

namespace isobit::onnx {

/// By open axis, in the order of the inputs: the first open axis that has the same size.
using AxisGroups = std::vector<std::size_t>;
/// By open axis: the size that it is taken to have.
using FixedSizes = std::map<std::size_t, std::int64_t>;

class Inputs {
 public:
  Inputs(const proto::Graph& graph, const ir::ReadOptions& options);

  /// Axes with one name are a group, unless a profile gives them ranges that exclude each other.
  [[nodiscard]] const AxisGroups& by_name() const { return by_name_; }
  /// Whether a profile split a name, or gave an input its rank.
  [[nodiscard]] bool follows_profiles() const { return follows_profiles_; }
  /// Each axis by itself. A name on many axes, as on a decoder's caches, is surely meant, and stays.
  [[nodiscard]] AxisGroups apart() const;
  /// Joins again the axes of one name that `graphs`, which were read with apart(), broadcast or require to be equal.
  [[nodiscard]] AxisGroups related_in(const std::vector<ir::Graph>& graphs) const;
  /// Restores each name for which a profile bounds only some axes, since that bounds the others too.
  [[nodiscard]] AxisGroups under_profiles(AxisGroups groups) const;

  /// For each profile, the bounds of the symbols that define() makes.
  [[nodiscard]] std::vector<std::vector<Bounds>> symbol_bounds(const AxisGroups& groups) const;
  /// What the profiles fix, without repeats.
  [[nodiscard]] std::set<FixedSizes> fixed_by_profiles() const;

  /// The model's own inputs, and then the initializers that are overridable. Returns the guards of `fixed`.
  std::vector<Expr> define(Scope& scope, const AxisGroups& groups, const FixedSizes& fixed) const;

 private:
  struct OpenAxis {
    std::string input;
    std::size_t position;
    /// Empty if it has none.
    std::string_view name;
  };

  [[nodiscard]] std::optional<Bounds> range_in(const ir::InputRanges& profile, std::size_t axis) const;
  [[nodiscard]] bool exclude_each_other(std::size_t a, std::size_t b) const;

  const std::vector<ir::InputRanges>& profiles_;
  std::vector<proto::ValueInfo> inputs_;
  std::vector<OpenAxis> axes_;
  AxisGroups by_name_;
  bool follows_profiles_ = false;
};

}  // namespace isobit::onnx
