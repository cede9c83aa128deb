// Runs steps on the engine of llm/ports.hpp, and owns its caches.
#pragma once

#include <optional>
#include <vector>

#include "base/tensor.hpp"
#include "llm/scheduler.hpp"
#include "schedule/backend.hpp"

namespace isobit::llm {

class Stepper {
 public:
  /// The caches hold `tokens`; by default a share of the memory, but at least one sequence of `length` if that fits.
  Stepper(const Engine& engine, std::optional<std::int64_t> tokens, std::int64_t length);

  [[nodiscard]] std::int64_t pages() const { return pages_; }
  /// Fills in the step's successors and log-probabilities.
  void run(Step& step);

 private:
  /// The sizes of a step, with what fills it up.
  struct Sizes {
    std::int64_t tokens, sequences, width, rows, filtered;
  };

  void allocate_caches();
  [[nodiscard]] Sizes sizes_of(const Step& step) const;
  /// Binds the next part of the block to a port, and returns the host's copy of it, filled with `fill`.
  template <class Number>
  Number* place(std::string_view port, DType dtype, std::initializer_list<std::int64_t> shape, Number fill);
  void write_tokens(const Step& step, const Sizes& sizes);
  void write_rows(const Step& step, const Sizes& sizes);

  Engine engine_;
  const schedule::Backend& backend_;
  Context context_;
  std::int64_t pages_ = 0;
  /// All inputs and then the outputs lie in one block, so that each direction takes one copy.
  Tensor host_, block_, view_;
  std::size_t used_ = 0;
};

}  // namespace isobit::llm
