// Computes the constants of an engine's plans ahead of time. Equal ones are kept once in the whole process, so the
// engines of one model share their weights.
#pragma once

#include <map>

#include "canonical/canonical.hpp"
#include "engine/weights.hpp"
#include "schedule/backend.hpp"

namespace isobit::engine {

class Packer {
 public:
  /// It tells `weights` what it has packed. `device` is the number of the back end's GPU, if that can be used.
  Packer(canonical::Evaluator evaluate, const schedule::Backend& backend, std::optional<int> device, Weights& weights,
         bool has_several_plans);

  /// Gives a graph's constants the memory of equal ones.
  static void share(ir::Graph& graph);

  /// The outputs of a graph without inputs. If they `are_final`, large ones go to the GPU at once, so that the host
  /// never holds all of its packed weights.
  std::vector<Tensor> pack(const ir::Graph& packing, bool are_final);

  /// Moves the large constants that needed no packing, such as embeddings, to the GPU too.
  void place_rest(schedule::Plan& plan) const;

 private:
  [[nodiscard]] bool moves(const Tensor& value) const;
  [[nodiscard]] Tensor place(const Tensor& value, bool on_device) const;

  canonical::Evaluator evaluate_;
  const schedule::Backend& backend_;
  std::optional<int> device_;
  Weights& weights_;
  bool remembers_;
  /// By the hash of a graph, and whether they are final.
  std::map<std::pair<Hash, bool>, std::vector<Tensor>> results_;
};

/// Copies the constants that lie in the back end's memory to the host.
ir::Graph with_host_constants(ir::Graph graph, const schedule::Backend& backend);

}  // namespace isobit::engine
