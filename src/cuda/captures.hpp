// Memory that the caller's CUDA graphs use, which they may replay after its context has let it go.
#pragma once

#include <memory>
#include <set>

#include "cuda/driver.hpp"

namespace isobit::cuda {

/// Its methods may be called from any thread. What it holds goes with it, since no graph may outlive its engine.
class Captures {
 public:
  using Memory = std::set<std::shared_ptr<void>>;

  Captures();
  Captures(const Captures&) = delete;
  Captures& operator=(const Captures&) = delete;
  ~Captures();

  /// Holds `memory` until the graph that `stream` is capturing, and every copy of it, is gone and has finished.
  void hold(Memory memory, Handle stream);
  /// Lets go of what only such graphs needed. The driver reports them on a thread that must not free memory.
  void release_unused();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace isobit::cuda
