#pragma once

#include <optional>
#include <vector>

#include "cpu/tile_program.hpp"

namespace isobit::cpu {

/// The program after a float32 product. A chain of maps on the sum, which may be multiplied by one of its earlier
/// values, and whose loads and stores run along the columns, is done while the sums are in registers. Any other program
/// runs on each finished block.
class Epilogue {
 public:
  Epilogue(const schedule::Kernel& kernel, const KernelOptions& options);

  [[nodiscard]] bool is_in_registers() const { return !program_; }

  /// The steps for any columns of the block's rows, which the product takes in `order` unless that is null. They
  /// last until the worker's next call.
  [[nodiscard]] std::span<const Finish> steps_for(Tile block, const std::int64_t* order, const Invocation& invocation,
                                                  Worker& worker) const;
  /// Does what the steps left to do for one panel.
  void complete(const Tile& block, const Invocation& invocation, Worker& worker) const;

 private:
  /// A buffer, or a literal that is repeated as wide as a panel. With neither, it is the sum.
  struct Operand {
    int slot = -1;
    std::optional<Grid> offset{};
    bool by_row = false;
    Tensor literal{};
  };
  struct Step {
    Finish::Kind kind;
    std::vector<Operand> operands{};
    MapLoop loop = nullptr;
  };

  bool find_chain(const schedule::Kernel& kernel);
  bool add_map(const schedule::Program& program, const schedule::Instruction& map, int sum, int kept);
  [[nodiscard]] std::optional<Operand> operand_of(const schedule::Instruction& instruction) const;

  const Isa& isa_;
  std::vector<Step> steps_;
  std::optional<TileProgram> program_;
};

}  // namespace isobit::cpu
