// Runs a plan on a back end: finds the symbols, checks the requirements, lays out memory and takes the host's steps.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "schedule/backend.hpp"

namespace isobit::engine {

/// A plan with its kernels compiled and its constants in the back end's memory.
struct CompiledPlan {
  CompiledPlan(std::shared_ptr<const schedule::Plan> source, schedule::Backend& backend,
               std::span<const std::int64_t> typical);

  std::shared_ptr<const schedule::Plan> plan;
  std::unique_ptr<schedule::Executable> executable;
  /// By buffer; null for all but the constants.
  std::vector<void*> constants;
  Tensor constant_memory;
  /// By control step.
  std::map<int, std::vector<CompiledPlan>> bodies;
};

/// For one thread at a time.
class Runner {
 public:
  /// `workspace` limits the memory for inner tensors; 0 for no limit.
  Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::size_t workspace = 0);

  /// Takes the symbols from the inputs' shapes, whose ranks must be right. Throws if the model cannot take them.
  void set_shapes(std::span<const Tensor> inputs);
  /// After set_shapes(): an output's shape, or its upper bound.
  [[nodiscard]] Ints output_shape(std::size_t output) const;
  /// Whether that is `shape`, for an output whose shape does not depend on data. It allocates nothing.
  [[nodiscard]] bool has_shape(std::size_t output, const Ints& shape) const;
  [[nodiscard]] bool depends_on_data(std::size_t output) const;

  /// After set_shapes(). All tensors are in the back end's memory. An output without data is allocated.
  /// `kernel_times`, if given, gets the milliseconds of each kernel.
  void run(std::span<const Tensor> inputs, std::span<Tensor> outputs, Stream stream,
           std::vector<double>* kernel_times = nullptr);
  /// Both, with fresh outputs.
  std::vector<Tensor> call(std::span<const Tensor> inputs, Stream stream);

  /// Gives back the memory for inner tensors.
  void release_memory();

 private:
  /// Kernels [first, end) run on the back end. Kernel `end`, if there is one, is a host step.
  struct Segment {
    int first, end;
    std::vector<const ir::Requirement*> requirements{};
    Tensor arena{};
    /// The values for which the arena is laid out.
    std::optional<Ints> symbols{};
  };

  void check(const Segment& segment) const;
  void lay_out(Segment& segment, Stream stream);
  [[nodiscard]] std::int64_t read_scalar(const void* memory, DType dtype, Stream stream) const;
  void measure(const schedule::Kernel& kernel, Stream stream);
  void control(int step, Stream stream);

  const schedule::Plan& plan_;
  const CompiledPlan& compiled_;
  const schedule::Backend& backend_;
  std::size_t workspace_;
  std::unique_ptr<schedule::Launcher> launcher_;
  std::vector<Segment> segments_;
  /// By symbol: the first segment that knows it.
  std::vector<std::size_t> known_from_;
  Ints symbols_;
  std::vector<void*> buffers_;
  std::map<int, std::vector<Runner>> bodies_;
  std::map<int, std::vector<Tensor>> results_;
};

}  // namespace isobit::engine
