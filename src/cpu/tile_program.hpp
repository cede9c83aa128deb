#pragma once

#include <vector>

#include "cpu/access.hpp"
#include "cpu/kernel.hpp"

namespace isobit::cpu {

/// Runs part of a kernel's scalar program on a tile, one instruction at a time. An instruction that does not vary
/// along the rows or the columns runs on one row or column, and a load that needs no conversion copies nothing.
class TileProgram {
 public:
  /// Runs `roots`, which are stores, or else is the one reduction whose terms are wanted.
  TileProgram(const schedule::Kernel& kernel, const std::vector<int>& roots, TileAxes axes,
              const KernelOptions& options);

  /// `given` has, by instruction, the values of the accumulator and of earlier reductions. For a reduction, returns
  /// its terms, which last until the worker's next run.
  Rows run(const Tile& tile, const Invocation& invocation, Worker& worker, const Rows* given) const;

  /// Runs stores that need nothing given.
  void run_in_pieces(const Tile& tile, const Invocation& invocation, Worker& worker) const;

  /// Runs all of `block`, which may be larger than a tile, with `sums` as its accumulators.
  void run_epilogue(Tile block, Rows sums, const Invocation& invocation, Worker& worker) const;

 private:
  struct Step {
    enum class Kind : std::uint8_t { literal, given, position, load, loop, extreme, reinterpret, choose, store };

    Kind kind;
    DType dtype;
    bool by_row, by_column;
    std::vector<int> operands{};
    MapLoop loop = nullptr;
    ExtremeLoop extreme = nullptr;
    LoadLoop load = nullptr;
    StoreLoop store = nullptr;
    std::optional<Access> access{};
    /// A buffer's slot, or the instruction that is given.
    int source = -1;
    /// Of a literal: one row of it.
    Tensor row{};
    int target = -1;  // register
  };
  struct Frame;

  int add(Step step);
  int add_instruction(const schedule::Instruction& instruction, Step step, const schedule::Program& program);
  int with_columns(int step);
  void assign_registers();

  [[nodiscard]] Rows load(const Step& step, const Frame& frame) const;
  [[nodiscard]] bool gather(const Step& step, const Frame& frame) const;
  void store(const Step& step, const Frame& frame) const;
  static void* dense_target(const Step& step, int value, const Frame& frame);
  [[nodiscard]] Rows choose(const Step& step, const Frame& frame) const;
  static Rows position(const Step& step, const Frame& frame);

  KernelOptions options_;
  TileAxes axes_;
  std::vector<Step> steps_;
  std::vector<int> spread_;
  Borders borders_;
  int registers_ = 0;
  int result_ = -1;
  std::int64_t accumulator_size_ = sizeof(float);
};

}  // namespace isobit::cpu
