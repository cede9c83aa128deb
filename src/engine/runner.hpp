// Runs a plan on a back end: finds the symbols, checks the requirements, lays out memory and takes the host's steps.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/arena.hpp"
#include "engine/pile.hpp"

namespace isobit::engine {

/// For one thread at a time. While the sizes fit its arenas, a run allocates only the outputs that it must.
class Runner {
 public:
  /// `workspace` limits the memory for inner tensors; 0 for no limit.
  Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::size_t workspace = 0);
  /// Runners that share a workspace take turns, except that the body of a loop or a branch runs within another.
  Runner(const CompiledPlan& compiled, const schedule::Backend& backend, std::shared_ptr<Workspace> workspace,
         bool is_body = false);

  /// Takes the symbols from the inputs' shapes, whose ranks must be right. Throws if the model cannot take them.
  void set_shapes(std::span<const Tensor> inputs);
  /// After set_shapes(): an output's shape, or its upper bound.
  [[nodiscard]] Ints output_shape(std::size_t output) const;
  /// The same into a vector that has room, for an output whose shape does not depend on data.
  void output_shape(std::size_t output, Ints& shape) const {
    evaluate_into(shape, plan_.outputs[output].shape, symbols_);
  }
  /// Whether that is `shape`, for an output whose shape does not depend on data. It allocates nothing.
  [[nodiscard]] bool has_shape(std::size_t output, std::span<const std::int64_t> shape) const;

  /// After set_shapes(). All tensors are in the back end's memory. An output without data is allocated.
  /// `kernel_times`, if given, gets the milliseconds of each kernel.
  void run(std::span<const Tensor> inputs, std::span<Tensor> outputs, Stream stream,
           std::vector<double>* kernel_times = nullptr);
  /// Both, with fresh outputs.
  std::vector<Tensor> call(std::span<const Tensor> inputs, Stream stream);

 private:
  /// What a host step keeps from run to run.
  struct Step {
    std::vector<Tensor> arguments, results;
    const Plugin::Kernel* plugin = nullptr;
    std::vector<Runner> bodies;
    /// The memory of a control step's results, which is on `side`. A loop reads one side while it writes the other.
    std::array<std::vector<Block*>, 2> blocks;
    unsigned side = 0;
    /// By stacked result of a loop with a condition.
    std::vector<Pile> piles;
  };

  struct Run {
    std::span<const Tensor> inputs;
    std::span<Tensor> outputs;
    /// If not empty, the memory of each output.
    std::span<Block* const> blocks;
    Stream stream;
    std::vector<double>* kernel_times = nullptr;
    /// The turn before had the same sizes, so what the invariant kernels wrote still holds.
    bool continues = false;
  };

  [[nodiscard]] bool depends_on_data(std::size_t output) const;
  static void evaluate_into(Ints& sizes, std::span<const Expr> shape, const Ints& symbols);
  void add_step(int position);
  void check(std::size_t segment) const;
  void place_outputs(const Segment& segment, const Run& run);
  void place_in(Block& block, Tensor& tensor, Stream stream) const;
  void place_tensors(std::size_t segment, const Run& run);
  void execute(const Run& run);
  void launch(int first, int end, const Run& run);

  // In host_steps.cpp.
  void take_step(const schedule::Kernel& kernel, Step& step, const Run& run);
  void view(Tensor& tensor, int buffer, std::span<const Expr> shape, const Run& run) const;
  [[nodiscard]] const std::shared_ptr<void>& owner_of(int id, const Run& run) const;
  [[nodiscard]] std::int64_t read_scalar(const void* memory, DType dtype, Stream stream) const;
  void measure(const schedule::Kernel& kernel, Stream stream);
  void call_plugin(const schedule::Kernel& kernel, Step& step, const Run& run);
  void control(const schedule::Kernel& kernel, Step& step, Stream stream);

  // In loops.cpp.
  void loop_while(const schedule::Kernel& kernel, Step& step, Stream stream);
  void repeat(const schedule::Kernel& kernel, Step& step, const Run& run);
  /// Of a counted loop's body. It may hold the turn back, to launch it together with later ones up to the `last`.
  void take_turn(std::int64_t turn, std::int64_t last, const Run& run);

  const schedule::Plan& plan_;
  const CompiledPlan& compiled_;
  const schedule::Backend& backend_;
  std::shared_ptr<Workspace> workspace_;
  std::unique_ptr<schedule::Launcher> launcher_;
  /// By segment.
  std::vector<Arena> arenas_;
  std::vector<std::vector<const ir::Requirement*>> requirements_;
  /// By symbol: the first segment that knows it.
  std::vector<std::size_t> known_from_;
  Ints symbols_;
  std::vector<void*> buffers_;
  /// Those of the turns that are held back, one after the other.
  Ints turn_symbols_;
  std::vector<void*> turn_buffers_;
  /// By the position of their kernels.
  std::map<int, Step> steps_;
};

}  // namespace isobit::engine
