// The constants of an engine's canonical graph, which only saving needs once the engine is built.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "canonical/canonical.hpp"

namespace isobit::engine {

/// Holds each constant itself, or else the way back to it from its packed form, which the engine holds anyway.
class Weights {
 public:
  /// Takes the elements out of the constants of `graph`. Their types, shapes and hashes stay.
  void take_from(ir::Graph& graph);

  /// `values` are outputs of `packing`. Lets go of each constant whose elements were all just moved into one.
  void learn(const ir::Graph& packing, std::span<const std::optional<Tensor>> values);

  /// Copies the constants that it still holds and that have no owner, since a build only borrows those.
  void own();

  /// The graph that was given to take_from(), whole again. `evaluate` must take constants that lie on a device.
  [[nodiscard]] ir::Graph restore(ir::Graph graph, const canonical::Evaluator& evaluate) const;

 private:
  std::map<Hash, Tensor> held_;
  /// Views of a packed constant.
  std::map<Hash, ir::Graph> unpacking_;
};

}  // namespace isobit::engine
